"""What the grid has done, and the report on it."""
