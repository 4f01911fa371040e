"""Kernels for the pipeline, and the tasks that run them on a worker."""
