"""The FFT's options as users give them, and their checks."""

import re
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from gpugrid.errors import InputError
from gpugrid.options import MAX_COUNT, Option, choice, whole
from gpugrid.units import parse_size, parse_time

if TYPE_CHECKING:
    from gpugrid.readers.recording import Layout

Window = str | tuple[Any, ...]


class FftOptions(TypedDict, total=False):
    """How to read the input, and what to compute."""

    output: Annotated[
        str | None, Option("complex (the default), power, or its mean or max.", "KIND")
    ]
    format: Annotated[str | None, Option("Raw samples: cf32, ci16, cu8, f32, ...", "TYPE")]
    rate: Annotated[float | str | None, Option("The sample rate, such as 2.4M.", "HZ")]
    center: Annotated[float | str | None, Option("The centre frequency.", "HZ")]
    channel: Annotated[int | None, Option("Only this channel, from 0.", "K")]
    iq: Annotated[bool, Option("Two channels are I and Q.")]
    hop: Annotated[int | None, Option("Samples between frames; by default the size.", "H")]
    window: Annotated[Window | None, Option("One of SciPy's: hann, or kaiser,8.", "NAME")]
    tail: Annotated[str, Option("Whether to drop or pad a part-filled end.", "drop|pad", "drop")]
    inverse: Annotated[bool, Option("The inverse transform.")]
    shift: Annotated[bool, Option("Frequencies in ascending order.")]
    db: Annotated[bool, Option("Power in decibels.")]
    scaling: Annotated[str, Option("raw, or spectrum or density as in Welch's.", "KIND", "raw")]
    average: Annotated[int | None, Option("One row for each K frames.", "K")]
    start: Annotated[int | str | None, Option("A time (1.5s) or a count of samples.", "AT")]
    duration: Annotated[int | str | None, Option("A time or a count of samples.", "SPAN")]
    chunk: Annotated[int | str, Option("Input bytes in each chunk.", "auto|SIZE", "auto")]
    latency: Annotated[float | str | None, Option("For a stream: each row's deadline.", "TIME")]


def output_of(options: FftOptions) -> str:
    needs_power = {
        "--db": options["db"],
        "--scaling": choice("scaling", options["scaling"], "raw", "spectrum", "density") != "raw",
        "--average": options["average"] is not None,
    }
    asked = next((name for name, given in needs_power.items() if given), None)
    if options["output"] is None:
        return "power" if asked else "complex"
    output = choice("output", options["output"], "complex", "power", "mean", "max")
    if output == "complex" and asked:
        raise InputError(f"{asked} applies to power; pass --output power, mean or max")
    return output


def latency_of(options: FftOptions) -> float | None:
    if options["latency"] is None:
        return None
    if not (seconds := parse_time(options["latency"])):
        raise InputError("--latency must be above 0; write it like 20ms")
    return seconds


def window_of(options: FftOptions, size: int) -> Window | None:
    """SciPy's name, or its name and parameters, from text such as ``kaiser,8``."""
    from gpugrid.operations.fft.spec import taper  # late: --help loads no NumPy

    window = options["window"]
    if window is None:
        return None
    try:
        if isinstance(window, str):
            name, *numbers = re.split(r"[\s,:()]+", window.strip(" ()").lower())
            values = (float(n) if "." in n or "e" in n else int(n) for n in numbers)
            window = (name, *values) if numbers else name
        if not isinstance(window, str | tuple):
            raise TypeError("not a name")
        hash(window)
        taper(window, min(size, 64))
    except (ValueError, TypeError, IndexError) as error:
        shown = repr(options["window"])[:40]
        raise InputError(
            f"--window {shown} is not one of SciPy's ({str(error).splitlines()[0][:80]});"
            " write it like hann, or like kaiser,8"
        ) from None
    return window


def samples_of(name: str, value: int | str, layout: "Layout") -> int:
    """A position or span: a bare count of samples, a time, or a size in bytes."""
    if not isinstance(value, str):
        return whole(name, value, least=-MAX_COUNT)
    text = value.strip().lower()
    if re.fullmatch(r"-?\d{1,15}", text):
        return int(text)
    sign, text = (-1, text[1:]) if text.startswith("-") else (1, text)
    if text.endswith("b"):
        return sign * (parse_size(text) // layout.stride_bytes)
    if not text[-1:].isalpha() or re.fullmatch(r"[\d.]+\s*[kmg]", text):
        raise InputError(f"--{name} {value} is unclear; write 1.5s, 2min, or a count of samples")
    seconds = parse_time(text)
    if layout.rate_hz is None:
        raise InputError(f"--{name} {value} needs the sample rate; pass --rate")
    return sign * round(seconds * layout.rate_hz)
