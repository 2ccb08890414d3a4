"""Training: tasks, losses, the optimizer, the step functions and the training loop."""
