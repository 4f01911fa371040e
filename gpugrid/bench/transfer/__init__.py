"""`gpugrid bench transfer`: data between submitter and workers, beside bare TLS and Dask."""
