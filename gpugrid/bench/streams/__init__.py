"""`gpugrid bench streams`: users' own functions, in each order and beside their peers."""
