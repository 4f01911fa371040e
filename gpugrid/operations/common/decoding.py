"""Stored samples as numbers: on the CPU here, and on a GPU with decoding.cu."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.buffers import Bytes
from gpugrid.samples import SampleFormat

CUDA_SOURCE = Path(__file__).with_suffix(".cu")
_KINDS = ("float", "int", "uint", "ulaw", "alaw")


def cuda_defines(stored: SampleFormat) -> dict[str, object]:
    return {
        "REAL": "double" if stored.is_double else "float",
        "KIND": _KINDS.index(stored.kind),
        "WIDTH": stored.width,
        "BITS": stored.bits,
        "IS_COMPLEX": int(stored.is_complex),
        "BIG_END": int(stored.big_endian),
        "ZERO": stored.zero,
        "GAIN": 1 / stored.full_scale,
    }


def decode(raw: Bytes, stored: SampleFormat) -> NDArray[Any]:
    """Stored bytes as floats, real or complex, with integers scaled to ±1."""
    order = ">" if stored.big_endian else "<"
    real: Any = np.float64 if stored.is_double else np.float32
    if stored.kind == "float":
        values = raw.view(f"{order}f{stored.width}").astype(real, copy=False)
    else:
        values = _integers(raw, stored, order).astype(real)
        if stored.zero:
            values -= stored.zero
        values *= 1 / stored.full_scale
    return values.view(f"c{2 * values.itemsize}") if stored.is_complex else values


def _integers(raw: Bytes, stored: SampleFormat, order: str) -> NDArray[Any]:
    if stored.kind in ("ulaw", "alaw"):
        return np.asarray(_g711_table(stored.kind)[raw])
    code = "i" if stored.kind == "int" else "u"
    if stored.width in (1, 2, 4, 8) and not stored.low_bits:
        return raw.view(f"{order}{code}{stored.width}")
    # Put the bytes at the top of a wider integer, so that shifting down extends the sign.
    wide = np.zeros((raw.size // stored.width, 8), np.uint8)
    top = slice(stored.width) if stored.big_endian else slice(8 - stored.width, None)
    wide[:, top] = raw.reshape(-1, stored.width)
    values = wide.reshape(-1).view(f"{order}{code}8") << (8 * stored.width - stored.bits)
    return np.asarray(values >> (64 - stored.bits))


def _g711_table(law: str) -> NDArray[Any]:
    code = np.arange(256) ^ (0xFF if law == "ulaw" else 0x55)
    exponent, mantissa, top_bit = (code >> 4) & 7, code & 15, code >> 7
    biased = (8 * mantissa + 132) << exponent
    magnitude = 132 - biased if law == "ulaw" else np.where(exponent, biased, 16 * mantissa + 8)
    return np.asarray(np.where(top_bit, magnitude, -magnitude))
