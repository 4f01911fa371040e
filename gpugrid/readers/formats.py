"""The names of sample formats: after ``--format``, in SigMF and as file extensions."""

import re
from typing import Any

import numpy as np

from gpugrid.errors import InputError, suggestion
from gpugrid.samples import SampleFormat

_NAME = re.compile(r"([cr]?)([fisu])(8|16|24|32|40|48|56|64)(?:_?([lb])e)?")
_KINDS: dict[str, Any] = {"f": "float", "i": "int", "s": "int", "u": "uint"}
_USUAL = ("cf32", "cf64", "ci16", "ci8", "cu8", "f32", "f64", "i32", "i16", "i8", "u8")
_ALIASES = {
    "cfile": "cf32",  # GNU Radio
    # URH and NumPy count the bits of I and Q together.
    "complex": "cf32",
    "complex16s": "ci8",
    "complex16u": "cu8",
    "complex32s": "ci16",
    "complex32u": "cu16",
    "complex64": "cf32",
    "complex128": "cf64",
    # UHD
    "fc32": "cf32",
    "fc64": "cf64",
    "sc8": "ci8",
    "sc16": "ci16",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def find_format(name: str) -> SampleFormat | None:
    """The format of that name, in any letter case, or None."""
    name = name.strip().lower()
    if name in ("ulaw", "alaw"):
        return SampleFormat("ulaw" if name == "ulaw" else "alaw", 1)
    if not (match := _NAME.fullmatch(_ALIASES.get(name, name))):
        return None
    kind, width = _KINDS[match[2]], int(match[3]) // 8
    if kind == "float" and width not in (2, 4, 8):
        return None
    return SampleFormat(kind, width, match[1] == "c", big_endian=match[4] == "b" and width > 1)


def parse_format(name: str) -> SampleFormat:
    """The format called `name`, such as ``cu8``, ``f32`` or ``ci16_be``."""
    if found := find_format(name):
        return found
    raise InputError(f"unknown sample format {name!r}; {suggestion(name, _USUAL)}")


def format_name(format: SampleFormat) -> str:
    if format.kind in ("ulaw", "alaw"):
        return format.kind
    prefix, suffix = "c" * format.is_complex, "_be" * format.big_endian
    return f"{prefix}{format.kind[0]}{8 * format.width}{suffix}"


def format_of_dtype(dtype: np.dtype[Any] | type | str) -> SampleFormat:
    """The format of an array's elements."""
    dtype = np.dtype(dtype)
    is_complex = dtype.kind == "c"
    width = dtype.itemsize // (2 if is_complex else 1)
    if dtype.kind not in "fciu" or width > 8:
        raise InputError(
            f"elements of type {dtype} are not samples; "
            "convert them to integers, float32, float64, complex64 or complex128"
        )
    kind: Any = "float" if is_complex else _KINDS[dtype.kind]
    return SampleFormat(kind, width, is_complex, big_endian=dtype.str[0] == ">")
