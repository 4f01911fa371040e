"""A job's own Python packages: resolved once by the submitter, and built once on each lender."""

from gpugrid.errors import JobError

KEPT_FREE = 0.1  # of a lender's disk, whatever limit its owner has set


class NotBuilt(JobError):
    """This machine cannot build the environment, though another may."""
