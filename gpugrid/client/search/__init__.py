"""The search job, from its options to its output."""
