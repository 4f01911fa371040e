"""Runs a user's function over many inputs, and hands back the results in order."""
