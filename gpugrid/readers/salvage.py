"""Reading around what cannot be read: bad sectors, and pages that a process has no memory for."""

import bisect
import errno
import os
from collections.abc import Iterable

import numpy as np

from gpugrid.data.buffers import Bytes, Memory, Source
from gpugrid.errors import JobError

PAGE_BYTES = 4096
# Errors about one place on the medium. Any other is about the whole input.
_LOCAL_ERRORS = (errno.EIO, errno.ENODATA, errno.EILSEQ, errno.EBADMSG)


def is_unreadable(error: JobError) -> bool:
    return isinstance(error.__cause__, OSError) and error.__cause__.errno in _LOCAL_ERRORS


def salvage(source: Source, start: int, stop: int) -> tuple[list[Memory], list[tuple[int, int]]]:
    """The readable runs between two offsets, and the start and stop of each gap."""
    data = np.empty(stop - start, np.uint8)
    gaps: list[tuple[int, int]] = []
    unread = [(start, stop)]
    while unread:
        low, high = unread.pop()
        try:
            source.read_into(low, data[low - start : high - start])
        except JobError as error:
            if not is_unreadable(error):
                raise
            first_page, last_page = low // PAGE_BYTES, (high - 1) // PAGE_BYTES
            if first_page == last_page:
                add_range(gaps, low, high)
            else:
                middle = (first_page + last_page + 1) // 2 * PAGE_BYTES
                unread += (middle, high), (low, middle)
    edges = [start, *(edge for gap in gaps for edge in gap), stop]
    runs = zip(edges[::2], edges[1::2], strict=True)
    return [Memory(data[low - start : high - start], low) for low, high in runs if low < high], gaps


def add_range(ranges: list[tuple[int, int]], start: int, stop: int) -> None:
    """Add to ascending ranges, joining those that touch."""
    low = bisect.bisect_left(ranges, start, key=lambda each: each[1])
    high = bisect.bisect_right(ranges, stop, key=lambda each: each[0])
    if low < high:
        start, stop = min(start, ranges[low][0]), max(stop, ranges[high - 1][1])
    ranges[low:high] = [(start, stop)]


class SourceCopy(Source):
    """A copy of some ranges of a source, to send by value. What was unreadable stays so."""

    def __init__(self, source: Source, ranges: Iterable[tuple[int, int]]) -> None:
        self.size = source.size
        self._runs = [run for start, stop in ranges for run in salvage(source, start, stop)[0]]

    def view(self, offset: int, size: int) -> Bytes | None:
        index = bisect.bisect_left(self._runs, offset + size, key=lambda run: run.size)
        if index < len(self._runs) and self._runs[index].base <= offset:
            return self._runs[index].view(offset, size)
        return None

    def read_into(self, offset: int, out: Bytes) -> None:
        if (view := self.view(offset, out.size)) is None:
            cause = OSError(errno.EIO, os.strerror(errno.EIO))
            raise JobError(f"byte {offset} could not be read") from cause
        out[:] = view
