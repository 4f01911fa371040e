"""A recording's layout, from what is stored, what the caller says, and the file's name."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpugrid.errors import InputError
from gpugrid.readers import arrays, wav
from gpugrid.readers.formats import format_name
from gpugrid.readers.names import NameHints
from gpugrid.readers.recording import Layout
from gpugrid.samples import SampleFormat

_PASS_IQ = "pass --iq to read each pair of values as one complex sample"
SCALED_NOTE = (
    "are read as samples, scaled to ±1; pass --integers numbers to keep them as they are,"
    " or --integers samples to confirm"
)


@dataclass(frozen=True)
class Stated:
    """What the caller says about the samples."""

    format: SampleFormat | None
    rate_hz: float | None
    center_hz: float | None
    iq: bool
    axis: int | None
    integers: str | None


def array_layout(
    shape: tuple[int, ...], dtype: np.dtype[Any], given: Stated
) -> tuple[Layout, list[str]]:
    layout = arrays.layout_of(shape, dtype, given.axis)
    if dtype.kind not in "iu" or given.integers or given.format:
        return layout, []
    if dtype.itemsize == 8:
        return arrays.as_numbers(layout), []
    return layout, [f"its {dtype.name} values {SCALED_NOTE}"]


def wav_warnings(header: wav.WavHeader, given: Stated, hints: NameHints) -> list[str]:
    is_radio = header.layout.channels == 2 and (header.is_kiwi or header.layout.center_hz)
    if is_radio and not (given.iq or given.format or hints.is_iq):
        return [*header.warnings, f"a radio wrote it; {_PASS_IQ}"]
    return list(header.warnings)


def raw_layout(format: SampleFormat, given: Stated) -> Layout:
    return Layout(format, channels=2 if given.iq and not format.is_complex else 1)


def settle(layout: Layout, given: Stated, hints: NameHints) -> tuple[Layout, list[str]]:
    """Apply the options and the file's name to what is stored. Also returns warnings."""
    stored, wanted = layout.format, given.format or layout.format
    if (
        (wanted.kind, wanted.width) != (stored.kind, stored.width)
        or wanted.big_endian > stored.big_endian
        or wanted.is_complex < stored.is_complex
    ):
        raise InputError(
            f"its samples are {format_name(stored)}, not {format_name(wanted)}; leave out --format"
        )
    if (given.iq or wanted.is_complex) and not stored.is_complex:
        layout = _paired(layout, interleaved=wanted.is_complex)
    if given.integers == "numbers":
        layout = arrays.as_numbers(layout)
    if given.center_hz is not None:
        layout = replace(layout, retunes=tuple((at, given.center_hz) for at, _ in layout.retunes))
    is_complex = layout.format.is_complex
    # A real recording whose name holds a frequency is audio demodulated from there.
    centers = given.center_hz, layout.center_hz, hints.center_hz
    center_hz = next((c for c in centers[: 3 if is_complex else 2] if c is not None), None)
    rate_hz = given.rate_hz or layout.rate_hz or hints.rate_hz
    warnings = []
    is_raw = hints.format is not None and layout.channels == 1
    if hints.is_iq and not is_complex and (layout.channels == 2 or is_raw):
        warnings.append(f"its name suggests I/Q; if so, {_PASS_IQ}")
    if hints.unclear and is_complex and None in (rate_hz, center_hz):
        warnings.append(
            f"cannot tell what {' and '.join(hints.unclear)} in the name stands for; "
            "pass --rate and --center"
        )
    return replace(layout, rate_hz=rate_hz, center_hz=center_hz), warnings


def _paired(layout: Layout, interleaved: bool) -> Layout:
    """Real values taken two at a time, as I and Q."""
    paired = replace(layout, format=replace(layout.format, is_complex=True), channels=1)
    across = layout.row_length or layout.channels
    if across == 2:
        return replace(paired, row_length=None)
    if interleaved and layout.channels == 1:
        if layout.row_length is None:
            return paired
        if across % 2 == 0:
            return replace(paired, row_length=across // 2)
    what = "columns" if layout.row_length else "channels"
    raise InputError(f"I/Q takes two {what}, and it has {across}; leave out --iq and --format")
