"""A run's data sets, and the pipeline that loads their batches."""
