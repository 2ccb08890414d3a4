"""The stages that `predict`, `embed` and `annotate` pass their images through.

    reading.py -> detection.py -> batches.py (cropping, then the model)

Each stage is a generator that takes and yields `Item` objects, one per image, in input order. It
runs in the consumer's thread, and only schedules jobs. A job is one call of an image processing
function of host_jobs.py, which a `WorkerPool` runs in a worker process or in a thread. The detector
and the model run in background threads.
"""
