"""The folder of a process that may be killed, and what must be removed along with it."""

import contextlib
import glob
import os
import shutil
import warnings

PROCESS_PREFIX = "gpugrid-process-"  # of a submitter's process, inside its worker's folder
_SHARED_MEMORY_LIST = "shared-memory"


def record_shared_memory(scratch: str) -> None:
    """Have multiprocessing list its shared memory in a file.

    It would tell a tracker process, but eviction kills that one too.
    """
    from multiprocessing import resource_tracker

    listing = os.open(
        os.path.join(scratch, _SHARED_MEMORY_LIST), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600
    )
    resource_tracker._resource_tracker._fd = listing  # type: ignore[attr-defined]


def clean_up(scratch: str) -> None:
    """Call in a process that is about to exit, once those that used the folder are gone."""
    for folder in (scratch, *glob.glob(os.path.join(glob.escape(scratch), f"{PROCESS_PREFIX}*"))):
        # From Python 3.13, the tracker ends with sys.exit.
        with contextlib.suppress(OSError, SystemExit), warnings.catch_warnings(action="ignore"):
            if os.path.getsize(listing := os.path.join(folder, _SHARED_MEMORY_LIST)):
                from multiprocessing import resource_tracker

                resource_tracker.main(os.open(listing, os.O_RDONLY))
    remove(scratch)


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            return
        os.chmod(path, 0o700)
        for parent, names, _ in os.walk(path):
            for folder in (os.path.join(parent, name) for name in names):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
    shutil.rmtree(path, ignore_errors=True)
