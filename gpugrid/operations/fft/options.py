"""FFT options as users give them, checked and turned into plain values."""

import operator
import re
from dataclasses import dataclass

from gpugrid.config.schema import one_of
from gpugrid.errors import InputError
from gpugrid.operations.fft.spec import MAX_SIZE, Window, taper
from gpugrid.readers.recording import Layout
from gpugrid.units import GIB, parse_size, parse_time

MAX_CHUNK_BYTES = GIB
_MAX_COUNT = 2**48


@dataclass(frozen=True)
class FftOptions:
    size: int
    output: str | None = None  # None: complex, unless another option needs power
    hop: int | None = None
    window: Window | None = None
    tail: str = "drop"
    inverse: bool = False
    shift: bool = False
    db: bool = False
    scaling: str = "raw"
    average: int | None = None
    channel: int | None = None
    start: int | str | None = None
    duration: int | str | None = None
    chunk: int | str = "auto"
    latency: float | str | None = None


def whole(name: str, value: object, least: int = 1, most: int = _MAX_COUNT) -> int:
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = least - 1
    if not least <= number <= most:
        raise InputError(f"--{name} is {value!r}; give a whole number from {least} to {most}")
    return number


def choice(name: str, value: object, *choices: str) -> str:
    try:
        return one_of(*choices)(value)
    except InputError as error:
        raise InputError(f"--{name}: {error}") from None


def size_of(options: FftOptions) -> int:
    return whole("size", options.size, most=MAX_SIZE)


def output_of(options: FftOptions) -> str:
    needs_power = {
        "--db": options.db,
        "--scaling": choice("scaling", options.scaling, "raw", "spectrum", "density") != "raw",
        "--average": options.average is not None,
    }
    asked = next((name for name, given in needs_power.items() if given), None)
    if options.output is None:
        return "power" if asked else "complex"
    output = choice("output", options.output, "complex", "power", "mean", "max")
    if output == "complex" and asked:
        raise InputError(f"{asked} applies to power; pass --output power, mean or max")
    return output


def chunk_bytes_of(chunk: int | str) -> int | None:
    """None for auto."""
    if str(chunk).strip().lower() == "auto":
        return None
    size = parse_size(chunk)
    if not 1 <= size <= MAX_CHUNK_BYTES:
        raise InputError(f"--chunk is {chunk}; give auto, or a size from 1 byte to 1GiB")
    return size


def latency_of(options: FftOptions) -> float | None:
    if options.latency is None:
        return None
    if not (seconds := parse_time(options.latency)):
        raise InputError("--latency must be above 0; write it like 20ms")
    return seconds


def window_of(options: FftOptions) -> Window | None:
    """SciPy's name, or its name and parameters, from text such as ``kaiser,8``."""
    window = options.window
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
        taper(window, min(size_of(options), 64))
    except (ValueError, TypeError, IndexError) as error:
        shown = repr(options.window)[:40]
        raise InputError(
            f"--window {shown} is not one of SciPy's ({str(error).splitlines()[0][:80]});"
            " write it like hann, or like kaiser,8"
        ) from None
    return window


def samples_of(name: str, value: int | str, layout: Layout) -> int:
    """A position or span: a bare count of samples, a time, or a size in bytes."""
    if not isinstance(value, str):
        return whole(name, value, least=-_MAX_COUNT)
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
