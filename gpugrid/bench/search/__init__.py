"""`gpugrid bench search`: values, one pattern and many, beside NumPy, CuPy and ripgrep."""
