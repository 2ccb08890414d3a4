"""Learning from a teacher model: the losses, the teacher, and the cache of its targets."""
