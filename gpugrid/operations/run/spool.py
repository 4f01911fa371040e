"""Bytes that are written once and then travel, without all being in memory at a time."""

import io
import mmap
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

from gpugrid.data import archive
from gpugrid.data.blobs import Blob
from gpugrid.units import MIB

_IN_MEMORY_BYTES = 8 * MIB


def packed(files: Mapping[str, Path]) -> Blob:
    """An archive of `files` as they are now."""
    size = sum(path.stat().st_size for path in files.values())
    return _spool(lambda stream: archive.pack(files, stream), size)


def unpack(data: memoryview, folder: Path) -> dict[str, str]:
    return archive.unpack(io.BufferedReader(_ViewReader(data)), folder)


def _spool(write: Callable[[IO[bytes]], None], size: int) -> Blob:
    if size <= _IN_MEMORY_BYTES:
        write(memory := io.BytesIO())
        return Blob.of(memory.getvalue())
    with tempfile.TemporaryFile() as file:
        write(file)
        file.flush()
        return Blob.of(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class _ViewReader(io.RawIOBase):
    """As BytesIO, which would copy."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._at = offset + (0, self._at, self._data.nbytes)[whence]
        return self._at

    def readinto(self, out: "memoryview", /) -> int:  # type: ignore[override]
        part = self._data[self._at : self._at + len(out)]
        out[: part.nbytes] = part
        self._at += part.nbytes
        return part.nbytes
