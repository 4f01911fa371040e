"""The submitter's side: it runs an operation's tasks on an executor, in one ordered window."""

import logging

from gpugrid.options import as_keywords

log = logging.getLogger("gpugrid.client")  # for warnings to the submitter


def _name_keywords(record: logging.LogRecord) -> bool:
    """The command line prints `with_flags`; every other handler has a caller in Python."""
    record.with_flags = record.getMessage()
    record.msg, record.args = as_keywords(record.getMessage()), ()
    return True


log.addFilter(_name_keywords)
