"""Benchmarks: gpugrid and its peers in the same run."""
