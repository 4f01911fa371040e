"""Benchmarks of the scheduler plugin, on CPU workers."""
