"""Writing a model for PyTorch, ONNX or StableHLO."""
