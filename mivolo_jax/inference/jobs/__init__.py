"""Prediction jobs, which are sharded over a cluster and resume after an interruption.

A job is all runs of `mivolo predict` that share one --output-directory. A shard is one partition of
its inputs, a task is the process that handles one shard, and a part is one Parquet file of results.
"""
