"""Runs a user's own function over a batch of inputs."""
