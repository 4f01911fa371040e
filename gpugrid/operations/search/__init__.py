"""Finding values and byte patterns: kernels for the pipeline."""
