"""Starts, confines and ends the process tree of a worker."""
