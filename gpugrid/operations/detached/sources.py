"""An input whose bytes go to the head with its tasks, and can be read from there later."""

import bisect
import errno
import functools
from collections.abc import Callable, Iterator

import numpy as np

from gpugrid.data.blobs import Blob
from gpugrid.data.buffers import Bytes, Source
from gpugrid.data.frames import SMALL_BYTES
from gpugrid.errors import JobError

Reads = list[tuple[int, Blob]]  # what was read at each offset, in ascending order


class NotedSource(Source):
    """Notes what is read from a source. A task that carries those bytes stores them only once."""

    def __init__(self, source: Source, unsent: list[Blob]) -> None:
        self._source, self.size, self._unsent = source, source.size, unsent
        self.reads: Reads = []

    def read_into(self, offset: int, out: Bytes) -> None:
        self._source.read_into(offset, out)
        if (blob := Blob.of(out)).size > SMALL_BYTES:
            self._unsent.append(blob)
            blob = Blob(blob.name, blob.size)
        bisect.insort(self.reads, (offset, blob), key=lambda read: read[0])

    def check_unchanged(self) -> None:
        self._source.check_unchanged()


class SourceAtHead(Source):
    """What a `NotedSource` has read. While it `is_blank`, it gives zeros and downloads nothing."""

    def __init__(self, size: int, reads: Reads, download: Callable[[Blob], memoryview]) -> None:
        self.size, self._reads, self.is_blank = size, reads, False
        self._download = functools.lru_cache(maxsize=2)(download)
        self._longest = max((blob.size for _, blob in reads), default=0)
        self._zeros: Bytes = np.zeros(self._longest, np.uint8)

    def view(self, offset: int, size: int) -> Bytes | None:
        if not self.is_blank or size > self._longest:
            return None
        list(self._parts(offset, size))  # what could not be read then, fails now
        return self._zeros[:size]

    def read_into(self, offset: int, out: Bytes) -> None:
        for at, blob, skipped, count in self._parts(offset, out.size):
            if not self.is_blank:
                data = self._download(blob) if blob.data is None else blob.data
                out[at : at + count] = data[skipped : skipped + count]

    def _parts(self, offset: int, size: int) -> Iterator[tuple[int, Blob, int, int]]:
        """For each read that is needed: where it goes, and the bytes to skip and take of it."""
        first = bisect.bisect_left(self._reads, offset - self._longest, key=lambda read: read[0])
        at = 0
        for index in range(first, len(self._reads)):
            start, blob = self._reads[index]
            if at == size or start > offset + at:
                break
            if (count := min(start + blob.size - offset, size) - at) > 0:
                yield at, blob, offset + at - start, count
                at += count
        if at < size:
            cause = OSError(errno.EIO, "unread")
            raise JobError(
                f"byte {offset + at} of an input could not be read at the submit"
            ) from cause
