"""From records to batches: sampling, worker processes and prefetching."""
