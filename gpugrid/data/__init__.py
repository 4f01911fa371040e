"""Where a job's bytes lie, and how they are read and written."""
