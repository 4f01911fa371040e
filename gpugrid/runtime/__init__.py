"""What a task runs in on a worker."""
