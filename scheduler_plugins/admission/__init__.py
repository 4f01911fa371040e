"""Which agents, workers and clients may join, and for how long."""
