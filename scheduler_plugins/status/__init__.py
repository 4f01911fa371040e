"""The state of the grid, for commands, the pool page and Prometheus."""
