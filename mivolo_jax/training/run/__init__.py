"""A run's directory: its metadata, lock, checkpoints and logs."""
