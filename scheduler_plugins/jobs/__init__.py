"""The jobs that the head keeps, and those that clients run while attached."""
