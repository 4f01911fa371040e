"""A finite impulse response filter: a correlation with the reversed taps."""
