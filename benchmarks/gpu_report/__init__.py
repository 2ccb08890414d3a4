"""`make gpu-report`: check, tune, benchmark and profile on one GPU, in one run."""
