"""Benchmarks against PyTorch, OpenVINO and ONNX Runtime. See `python -m benchmarks --help`."""
