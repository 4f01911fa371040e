"""Removes what a job leaves behind in scratch folders and shared memory."""

import contextlib
import os
import shutil
import subprocess
import sys
import warnings

SCRATCH_PREFIX = "gpugrid-job-"
KERNELS = "gpugrid-kernels"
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
    """Call in a process that is about to exit, once the job's processes are gone."""
    # From Python 3.13, the tracker ends with sys.exit.
    with contextlib.suppress(OSError, SystemExit), warnings.catch_warnings(action="ignore"):
        if os.path.getsize(listing := os.path.join(scratch, _SHARED_MEMORY_LIST)):
            from multiprocessing import resource_tracker

            resource_tracker.main(os.open(listing, os.O_RDONLY))
    _remove(scratch)


def clean_up_user(folders: list[str]) -> None:
    """Remove all that the jobs' own user has in `folders`, unless another job still runs."""
    found = []
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            found += [
                each for each in entries if each.stat(follow_symlinks=False).st_uid == os.getuid()
            ]
    if any(each.name.startswith(SCRATCH_PREFIX) for each in found):
        return
    for each in found:
        if each.name != KERNELS:
            _remove(each.path)
    with contextlib.suppress(OSError):
        subprocess.run(["ipcrm", "--all"], stderr=subprocess.DEVNULL, check=False)


def _remove(path: str) -> None:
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


if __name__ == "__main__":
    clean_up(sys.argv[1])
    if sys.argv[2:] == ["--own-user"]:
        clean_up_user([os.path.dirname(sys.argv[1]), "/tmp", "/var/tmp", "/dev/shm", "/dev/mqueue"])
