"""All that reaches past Dask's plugin interface on the scheduler."""
