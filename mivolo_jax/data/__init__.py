"""Data set readers, cropping and batch loading.

Worker processes import this package, so it must not import JAX.
"""
