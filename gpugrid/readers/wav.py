"""WAV headers: RIFF, big-endian RIFX, RF64 and BW64, plain or extensible."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gpugrid.data.buffers import Source
from gpugrid.errors import InputError
from gpugrid.readers import wav_format
from gpugrid.readers.recording import Layout
from gpugrid.readers.streams import Cursor, SourceCursor, StreamCursor
from gpugrid.units import GIB, KIB

_PROBES, _PROBE_VALUES = 32, 1024
_REPAIR = "copy it again, or cut off the header and pass --format"


@dataclass(frozen=True)
class WavHeader:
    """The header of a WAV file."""

    layout: Layout
    order: str  # struct's mark for the byte order
    start: int  # of the samples
    size: int  # of the samples, as declared
    file_size: int  # as declared
    is_kiwi: bool  # KiwiSDR writes I/Q as many data chunks, with a time stamp before each
    warnings: list[str]

    @property
    def stream_limit_bytes(self) -> int | None:
        """Where piped samples end, or None for the placeholders 0, 2 GiB and 4 GiB."""
        near = (abs(self.size - mark) <= 64 * KIB for mark in (2 * GIB, 4 * GIB))
        return None if self.size == 0 or any(near) else self.size


def is_wav(cursor: Cursor) -> bool:
    return cursor.starts_with(b"RIFF", b"RIFX", b"RF64", b"BW64") and cursor.peek(12)[8:] == b"WAVE"


def read_header(cursor: Cursor) -> WavHeader:
    """Leaves the cursor at the first sample."""
    riff = cursor.read(12)
    order = ">" if riff.startswith(b"RIFX") else "<"
    (riff_size,) = struct.unpack_from(order + "I", riff, 4)
    bodies: dict[bytes, bytes] = {}
    while True:
        head = cursor.read(8)
        if len(head) < 8:
            raise InputError(f"the WAV file ends before its samples begin; {_REPAIR}")
        tag, size = struct.unpack(order + "4sI", head)
        if tag == b"data":
            break
        if not _is_tag(tag):
            raise InputError(f"the WAV header is damaged at byte {cursor.position - 8}; {_REPAIR}")
        if tag in (b"fmt ", b"ds64", b"auxi", b"kiwi"):
            bodies[tag] = cursor.peek(min(size, 64))
        cursor.skip(size)
        # Some writers leave out the byte that pads a chunk to an even length.
        if size % 2 and cursor.peek(4) not in (b"data", b"fmt ", b"LIST", b"fact"):
            cursor.skip(1)
    if len(bodies.get(b"fmt ", b"")) < 16:
        raise InputError("no WAV format chunk comes before the samples; rewrite it with sox")
    if size == 0xFFFFFFFF and len(bodies.get(b"ds64", b"")) >= 16:
        riff_size, size = struct.unpack_from(order + "QQ", bodies[b"ds64"])
    layout, warnings = wav_format.parse(bodies[b"fmt "], order, lambda w: _probe(cursor, size, w))
    layout = replace(layout, center_hz=_center(bodies.get(b"auxi", b"")))
    is_kiwi = b"kiwi" in bodies
    return WavHeader(layout, order, cursor.position, size, riff_size + 8, is_kiwi, warnings)


def sample_ranges(header: WavHeader, file: Source) -> tuple[list[tuple[int, int]], int]:
    """The offset and size of each run of samples, and the size that the file declares for all."""
    cursor, ranges = SourceCursor(file, header.start), []
    for size in _data_chunks(header, cursor):
        ranges.append((cursor.position, size))
        cursor.skip(size)
    if len(ranges) == 1:
        return [(header.start, _sample_bytes(header, file))], header.size
    present = [(offset, min(size, file.size - offset)) for offset, size in ranges]
    return present, sum(size for _, size in ranges)


class PipedChunks(io.RawIOBase):
    """The samples of a piped WAV file that may have several data chunks."""

    def __init__(self, header: WavHeader, cursor: StreamCursor) -> None:
        self._cursor, self._sizes, self._left = cursor, _data_chunks(header, cursor), 0

    def readinto(self, buffer: Any) -> int:
        while not self._left:
            if (size := next(self._sizes, None)) is None:
                return 0
            self._left = size
        data = self._cursor.read_some(min(self._left, len(buffer)))
        memoryview(buffer)[: len(data)] = data
        self._left -= len(data)
        return len(data)

    def fileno(self) -> int:
        return self._cursor.stream.fileno()

    def close(self) -> None:
        self._cursor.stream.close()


def _data_chunks(header: WavHeader, cursor: Cursor) -> Iterator[int]:
    """The size of each data chunk, with the cursor at its start. The caller moves past it."""
    yield (size := header.size)
    # A KiwiSDR's header is behind its file while it records.
    while header.is_kiwi or cursor.position + 8 < header.file_size:
        cursor.skip(size % 2)
        if len(head := cursor.read(8)) < 8 or not _is_tag(head[:4]):
            return
        tag, size = struct.unpack(header.order + "4sI", head)
        if tag == b"data":
            yield size
        else:
            cursor.skip(size)


def _probe(cursor: Cursor, size: int, width: int) -> Iterator[bytes]:
    """Some values from all over a file, or from the start of a pipe."""
    run_bytes = min(size or GIB, _PROBE_VALUES * width)
    if not isinstance(cursor, SourceCursor):
        yield cursor.peek(run_bytes)
        return
    present = cursor.source.size - cursor.position
    last = max(0, min(size or present, present) - run_bytes)
    for skip in range(0, last + 1, max(run_bytes, last // width // _PROBES * width)):
        yield SourceCursor(cursor.source, cursor.position + skip).peek(run_bytes)


def _sample_bytes(header: WavHeader, file: Source) -> int:
    """How many bytes of samples the file holds. A killed recorder leaves a wrong size."""
    present = file.size - header.start
    if header.size >= present:
        return present
    if header.size and header.file_size == file.size:
        return header.size
    # Past 4 GiB, a plain RIFF header holds only the low 32 bits of the size.
    for size in range(header.size, present, 4 * GIB):
        for end in {size, size + size % 2}:
            if _only_tags_follow(SourceCursor(file, header.start + end), header.order):
                return size
    return present


def _only_tags_follow(cursor: SourceCursor, order: str) -> bool:
    left = cursor.source.size - cursor.position
    head = cursor.peek(8)
    if not left or head.startswith((b"ID3\2", b"ID3\3", b"ID3\4")):
        return True
    if len(head) < 8:
        return False
    tag, size = struct.unpack(order + "4sI", head)
    if left == 128 and tag.startswith(b"TAG"):
        return True
    if not _is_tag(tag) or 8 + size > left:
        return head.startswith(b"LIST")
    # Loud samples can look like one chunk, but hardly like two in a row.
    cursor.skip(8 + size + size % 2)
    return _is_tag(cursor.peek(3))


def _is_tag(tag: bytes) -> bool:
    return all(0x20 <= byte < 0x7F for byte in tag)


def _center(auxi: bytes) -> float | None:
    """SDR programs note two Windows timestamps here, then the frequency; some write XML."""
    if len(auxi) < 36:
        return None
    month, center = struct.unpack_from("<2xH28xI", auxi)
    return float(center) if month <= 12 and center else None
