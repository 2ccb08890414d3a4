"""Layer-by-layer numerical comparison of a model with its PyTorch reference."""
