"""Inputs, each of which fills the caller's buffer."""
