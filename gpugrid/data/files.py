"""Files as sources that a worker can open for itself, if it sees the very same file."""

import hashlib
import os
import stat
import weakref
from typing import Any

from gpugrid.data.buffers import Bytes, Region, Source
from gpugrid.errors import InputError, JobError
from gpugrid.portable import NO_BLOCK, open_file, read_at

_SAMPLE_BYTES = 4096


class NotVisible(Exception):
    """This process cannot see the file that the client means."""


class FileSource(Source):
    """A regular file or block device. It pickles as its path and fingerprint."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self.path = os.path.realpath(path)
        self._fd: int | None = None
        try:
            self._fd = self._open()
            self.size = os.lseek(self._fd, 0, os.SEEK_END)
            self.fingerprint = _fingerprint(self._fd, self.size)
        except OSError as error:
            fix = (
                "check its permissions" if isinstance(error, PermissionError) else "check the path"
            )
            raise InputError(f"{self.name}: {error.strerror}; {fix}") from None

    def _open(self) -> int:
        # Without NO_BLOCK, a FIFO of this name would hang the open.
        fd = open_file(self.path, os.O_RDONLY | NO_BLOCK)
        weakref.finalize(self, os.close, fd)
        mode = os.fstat(fd).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISBLK(mode)):
            raise OSError(0, "Is a directory" if stat.S_ISDIR(mode) else "Not a regular file")
        return fd

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_fd": None}

    def attach(self) -> None:
        """Open the file after unpickling, or raise NotVisible."""
        if self._fd is not None:
            return
        try:
            fd = self._open()
            same = _fingerprint(fd, os.lseek(fd, 0, os.SEEK_END)) == self.fingerprint
        except OSError:
            same = False
        if not same:
            raise NotVisible(self.path)
        self._fd = fd

    def region(self, offset: int, size: int) -> Region:
        assert self._fd is not None, "attach() comes first"
        return Region(self._fd, offset)

    def read_into(self, offset: int, out: Bytes) -> None:
        assert self._fd is not None, "attach() comes first"
        done = 0
        while done < out.size:
            try:
                count = read_at(self._fd, out[done:].data, offset + done)
            except OSError as error:
                raise JobError(f"{self.name}: {error.strerror} at byte {offset + done}") from error
            if count == 0:
                raise JobError(f"{self.name} shrank while it was read; run again once it is whole")
            done += count


def _fingerprint(fd: int, size: int) -> str:
    # Inode and change time survive NFS, and tell a file from its copy; the device number does not.
    status = os.fstat(fd)
    digest = hashlib.sha256(
        repr((size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)).encode()
    )
    sample = memoryview(bytearray(_SAMPLE_BYTES))
    for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
        try:
            digest.update(sample[: read_at(fd, sample, offset)])
        except OSError as error:  # a bad sector is for the job to report
            digest.update(str(error.errno).encode())
    return digest.hexdigest()
