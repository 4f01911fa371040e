"""A WAV file's format chunk, with each field checked against the others and against the samples."""

import struct
from collections.abc import Callable, Iterable

import numpy as np

from gpugrid.errors import InputError
from gpugrid.readers.recording import Layout
from gpugrid.samples import SampleFormat

_PCM, _FLOAT, _ALAW, _ULAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
_CODECS = {2: "ADPCM", 0x11: "IMA ADPCM", 0x31: "GSM", 0x50: "MPEG", 0x55: "MP3"}


def parse(
    chunk: bytes, order: str, probe: Callable[[int], Iterable[bytes]]
) -> tuple[Layout, list[str]]:
    """The layout, and warnings. `probe(width)` gives some runs of whole values."""
    codec, channels, rate, byte_rate, stride, bits = struct.unpack_from(order + "HHIIHH", chunk)
    used_bits = bits
    if codec == _EXTENSIBLE:
        if len(chunk) < 40:
            raise _inconsistent("its extensible format chunk is cut short")
        used_bits = struct.unpack_from(order + "H", chunk, 18)[0] or bits
        # The GUID starts with the codec, which big-endian writers store in 16 or in 32 bits.
        codec = max(struct.unpack_from(order + "HH", chunk, 24))
    if codec not in (_PCM, _FLOAT, _ALAW, _ULAW):
        name = _CODECS.get(codec, f"codec {codec:#06x}")
        raise InputError(f"the samples are compressed ({name}); convert them to PCM with ffmpeg")
    width = stride // channels if channels else 0
    fits = {_PCM: 0 < bits <= 8 * width <= 64, _FLOAT: bits == 8 * width and width in (2, 4, 8)}
    if width * channels != stride or not fits.get(codec, width == 1):
        raise _inconsistent(f"{channels} channels of {bits} bits make no block of {stride} bytes")
    if used_bits > 8 * width:
        raise _inconsistent(f"{used_bits} valid bits do not fit in {width} bytes")
    if codec == _FLOAT:
        format = SampleFormat("float", width, big_endian=order == ">")
    elif codec != _PCM:
        format = SampleFormat("alaw" if codec == _ALAW else "ulaw", 1)
    elif width == 1:
        format = SampleFormat("uint", 1, wav_zero=True)
    else:
        is_low = used_bits <= 8 * width - 8 and _is_low(probe(width), order, width, used_bits, bits)
        format = SampleFormat(
            "int", width, False, order == ">", low_bits=used_bits * is_low or None
        )
    warnings = []
    if byte_rate != rate * stride % 2**32:
        warnings.append(
            f"the header is inconsistent: {rate} samples of {stride} bytes a second do not make"
            f" its byte rate of {byte_rate}; pass --rate if {rate} Hz is wrong"
        )
    return Layout(format, channels, float(rate) or None), warnings


def _is_low(runs: Iterable[bytes], order: str, width: int, used_bits: int, bits: int) -> bool:
    """Whether the bits in use lie at the low end, as ALSA writes, and not at the top as is due."""
    raw = np.frombuffer(b"".join(run[: len(run) - len(run) % width] for run in runs), np.uint8)
    low_first = raw.reshape(-1, width)[:, :: -1 if order == ">" else 1]
    spare, is_declared_whole = width - -(-used_bits // 8), bits == 8 * width
    if not raw.any():
        return not is_declared_whole
    if not low_first[:, :spare].any():
        return False
    if np.isin(low_first[:, -spare:], (0, 0xFF)).all():
        return True
    if is_declared_whole:
        return False
    raise _inconsistent(f"it declares {bits} bits, but the samples fill all {8 * width}")


def _inconsistent(cause: str) -> InputError:
    return InputError(f"the WAV header is inconsistent: {cause}; rewrite it with sox or ffmpeg")
