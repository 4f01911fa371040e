"""A job's own Python packages: resolved once by the submitter, and built once on each lender."""
