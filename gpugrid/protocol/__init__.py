"""What the grid's processes tell each other, typed and versioned."""
