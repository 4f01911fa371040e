"""Benchmarks of the scheduler plugin. Run them from the checkout, with ``python -m``."""
