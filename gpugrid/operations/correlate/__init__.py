"""Correlation of a recording with a bank of templates."""
