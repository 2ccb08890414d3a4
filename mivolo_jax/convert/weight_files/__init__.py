"""Reading weights files and their settings, without PyTorch and without executing pickled code."""
