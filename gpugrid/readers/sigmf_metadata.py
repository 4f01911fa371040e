"""SigMF's JSON metadata."""

import json
from dataclasses import dataclass
from typing import Any

from gpugrid.data.buffers import Source
from gpugrid.errors import InputError
from gpugrid.readers.formats import find_format
from gpugrid.readers.recording import Layout
from gpugrid.text import decode_text
from gpugrid.units import MIB, parse_rate

_MAX_BYTES = 256 * MIB
_FIX = "correct the metadata"


@dataclass(frozen=True)
class SigmfMetadata:
    """What a ``.sigmf-meta`` file says about its samples."""

    layout: Layout
    dataset: str | None  # the data file's name, if it is not the usual one
    headers: tuple[tuple[int, int], ...]  # (sample, bytes before it that are not samples)
    trailing_bytes: int
    last_capture: int  # its first sample
    warnings: tuple[str, ...]

    def ranges(self, size: int) -> list[tuple[int, int]]:
        """Where the samples lie in a data file of `size` bytes: offsets and sizes."""
        end = size - self.trailing_bytes
        ranges, offset, sample = [], 0, 0
        for start, header_bytes in self.headers:
            length = (start - sample) * self.layout.stride_bytes
            ranges.append((offset, min(length, end - offset)))
            offset, sample = offset + length + header_bytes, start
        return [*ranges, (offset, end - offset)]


def parse(source: Source) -> SigmfMetadata:
    document = _document(source)
    top = document.get("global") if isinstance(document, dict) else None
    if not isinstance(top, dict):
        raise InputError(f'the SigMF metadata has no "global" object; {_FIX}')
    if top.get("core:metadata_only") is True:
        raise InputError("core:metadata_only says that no samples come with it; get the recording")
    datatype = top.get("core:datatype")
    format = find_format(datatype) if isinstance(datatype, str) else None
    if format is None:
        found = "missing" if datatype is None else f"{datatype!r:.40}, which is unknown"
        raise InputError(f'core:datatype is {found}; set it to a type such as "cf32_le"')
    warnings = []
    if format.width > 1 and not str(datatype).strip().lower().endswith(("le", "be")):
        warnings.append(f"core:datatype {datatype!r} names no byte order; read as little-endian")
    dataset = top.get("core:dataset") or None
    if dataset is not None and (not isinstance(dataset, str) or {"/", "\0"} & set(dataset)):
        raise InputError(f"core:dataset must name a file beside the metadata; {_FIX}")
    rate_hz = _number(top, "core:sample_rate")
    if rate_hz is not None and rate_hz <= 0:
        raise InputError(f"core:sample_rate is {rate_hz:g}, and must be above 0; {_FIX}")

    captures = _captures(document.get("captures") or [], _count(top, "core:offset"))
    tunings: list[tuple[int, float]] = []
    for start, capture in captures:
        frequency = _number(capture, "core:frequency")
        if frequency is not None and (not tunings or tunings[-1][1] != frequency):
            tunings.append((start, frequency))
    channels = _count(top, "core:num_channels", least=1)
    center_hz = tunings[0][1] if tunings else None
    headers = ((start, _count(capture, "core:header_bytes")) for start, capture in captures)
    return SigmfMetadata(
        Layout(format, channels, rate_hz, center_hz, tuple(tunings[1:])),
        dataset,
        tuple((start, size) for start, size in headers if size),
        _count(top, "core:trailing_bytes"),
        captures[-1][0] if captures else 0,
        tuple(warnings),
    )


def _document(source: Source) -> Any:
    if source.size > _MAX_BYTES:
        raise InputError("the SigMF metadata is over 256 MiB; remove its annotations")
    raw = source.read(0, source.size).tobytes()
    text = decode_text(raw, "replace")  # the fields that we read are ASCII
    try:
        return json.loads(text, object_pairs_hook=_without_contradictions, strict=False)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"the SigMF metadata is not valid JSON ({error}); {_FIX}") from None


def _without_contradictions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise InputError(f"{key} is given twice, with different values; remove one")
        table[key] = value
    return table


def _captures(captures: object, offset: int) -> list[tuple[int, dict[str, Any]]]:
    """Each capture in order, with its first sample counted from the start of the file."""
    if not isinstance(captures, list) or not all(isinstance(entry, dict) for entry in captures):
        raise InputError(f'"captures" must be a list of objects; {_FIX}')
    starts = [_count(capture, "core:sample_start") for capture in captures]
    # Indices should count from core:offset, but many writers count from 0 regardless.
    if min(starts, default=0) >= offset:
        starts = [start - offset for start in starts]
    return sorted(zip(starts, captures, strict=True), key=lambda pair: pair[0])


def _number(table: dict[str, Any], key: str) -> float | None:
    if (value := table.get(key)) is None:
        return None
    try:
        return parse_rate(value)
    except InputError:
        raise InputError(f"{key} is {value!r:.40}, not a number; {_FIX}") from None


def _count(table: dict[str, Any], key: str, least: int = 0) -> int:
    value = table.get(key)
    number = value if type(value) is int else _number(table, key)
    if number is None:
        return least
    if number < least or number != int(number):
        raise InputError(f"{key} is {value!r:.40}, not a whole number from {least} up; {_FIX}")
    return int(number)
