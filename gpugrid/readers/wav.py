"""WAV headers: RIFF, big-endian RIFX, RF64 and BW64, plain or extensible."""

import struct
from dataclasses import dataclass, replace

from gpugrid.data.buffers import Source
from gpugrid.errors import InputError
from gpugrid.readers.recording import Layout
from gpugrid.readers.streams import Cursor, SourceCursor
from gpugrid.samples import SampleFormat
from gpugrid.units import GIB, KIB

_PCM, _FLOAT, _ALAW, _ULAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
_CODECS = {2: "ADPCM", 0x11: "IMA ADPCM", 0x31: "GSM", 0x50: "MPEG", 0x55: "MP3"}
_REPAIR = "copy it again, or cut off the header and pass --format"


@dataclass(frozen=True)
class WavHeader:
    """The header of a WAV file."""

    layout: Layout
    order: str  # struct's mark for the byte order
    start: int  # of the samples
    size: int  # of the samples, as declared
    file_size: int  # as declared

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
        if tag in (b"fmt ", b"ds64", b"auxi"):
            bodies[tag] = cursor.peek(min(size, 64))
        cursor.skip(size)
        # Some writers leave out the byte that pads a chunk to an even length.
        if size % 2 and cursor.peek(4) not in (b"data", b"fmt ", b"LIST", b"fact"):
            cursor.skip(1)
    if len(bodies.get(b"fmt ", b"")) < 16:
        raise InputError("no WAV format chunk comes before the samples; rewrite it with sox")
    if size == 0xFFFFFFFF and len(bodies.get(b"ds64", b"")) >= 16:
        riff_size, size = struct.unpack_from(order + "QQ", bodies[b"ds64"])
    layout = replace(_layout(bodies[b"fmt "], order), center_hz=_center(bodies.get(b"auxi", b"")))
    return WavHeader(layout, order, cursor.position, size, riff_size + 8)


def sample_bytes(header: WavHeader, file: Source) -> int:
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


def _layout(fmt: bytes, order: str) -> Layout:
    codec, channels, rate, _, stride, bits = struct.unpack_from(order + "HHIIHH", fmt)
    if codec == _EXTENSIBLE and len(fmt) >= 40:
        # The GUID starts with the codec, which big-endian writers store in 16 or in 32 bits.
        codec = max(struct.unpack_from(order + "HH", fmt, 24))
    if codec not in (_PCM, _FLOAT, _ALAW, _ULAW):
        name = _CODECS.get(codec, f"codec {codec:#06x}")
        raise InputError(f"the samples are compressed ({name}); convert them to PCM with ffmpeg")
    width = stride // channels if channels else 0
    fits = {_PCM: 0 < bits <= 8 * width <= 64, _FLOAT: bits == 8 * width and width in (2, 4, 8)}
    if width * channels != stride or not fits.get(codec, width == 1):
        raise InputError(
            f"the WAV header is inconsistent: {channels} channels of {bits} bits do not make "
            f"a block of {stride} bytes; rewrite it with sox or ffmpeg"
        )
    if codec == _FLOAT:
        format = SampleFormat("float", width, big_endian=order == ">")
    elif codec != _PCM:
        format = SampleFormat("alaw" if codec == _ALAW else "ulaw", 1)
    elif width == 1:
        format = SampleFormat("uint", 1, wav_zero=True)
    else:
        format = SampleFormat("int", width, big_endian=order == ">")
    return Layout(format, channels, float(rate) or None)


def _center(auxi: bytes) -> float | None:
    """SDR programs note two Windows timestamps here, then the frequency; some write XML."""
    if len(auxi) < 36:
        return None
    month, center = struct.unpack_from("<2xH28xI", auxi)
    return float(center) if month <= 12 and center else None
