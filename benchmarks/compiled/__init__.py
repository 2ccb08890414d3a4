"""Compile the models for NVIDIA GPUs and analyze the result, on a machine without a GPU."""
