"""`gpugrid bench harvest`: how much of the time that desks lend is kept."""
