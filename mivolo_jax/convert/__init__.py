"""Weight conversion to and from PyTorch, the registry of model families, and graph export."""
