"""The FFT's options as users give them, and their checks."""

import re
from typing import TYPE_CHECKING, Annotated, Any, cast

from gpugrid.errors import InputError
from gpugrid.operations.common.options import ReadOptions
from gpugrid.options import Option, choice
from gpugrid.units import parse_time

if TYPE_CHECKING:
    from gpugrid.operations.fft.spec import Window


class FftOptions(ReadOptions, total=False):
    """How to read the input, and what to compute."""

    output: Annotated[
        str | None, Option("complex (the default), power, or its mean or max.", "KIND")
    ]
    frame: Annotated[int | None, Option("Samples in a frame, padded with zeros to the size.", "M")]
    hop: Annotated[int | None, Option("Samples between frames; by default a frame.", "H")]
    window: Annotated[Any, Option("One of SciPy's (hann, or kaiser,8), or an array.", "NAME|FILE")]
    detrend: Annotated[bool, Option("Remove each frame's mean.")]
    tail: Annotated[str, Option("Whether to drop or pad a part-filled end.", "drop|pad", "drop")]
    inverse: Annotated[bool, Option("The inverse transform.")]
    real: Annotated[bool, Option("The inverse gives real samples, from one-sided spectra.")]
    shift: Annotated[bool, Option("Frequencies in ascending order.")]
    db: Annotated[bool, Option("Power in decibels.")]
    scaling: Annotated[str, Option("raw, or spectrum or density as in Welch's.", "KIND", "raw")]
    average: Annotated[int | None, Option("One row for each K frames.", "K")]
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


def window_of(options: FftOptions, frame: int) -> "Window | None":
    """SciPy's name, or its name and parameters, from text such as ``kaiser,8``; or an array."""
    from gpugrid.operations.common.numbers import holds_numbers
    from gpugrid.operations.fft.spec import taper  # late: --help loads no NumPy

    window = options["window"]
    if window is None:
        return None
    if isinstance(window, str) and holds_numbers(window):
        return _weights(window, frame)
    if not isinstance(window[0] if isinstance(window, tuple) and window else window, str):
        return _weights(window, frame)
    try:
        if isinstance(window, str):
            name, *numbers = re.split(r"[\s,:()]+", window.strip(" ()").lower())
            values = (float(n) if "." in n or "e" in n else int(n) for n in numbers)
            window = (name, *values) if numbers else name
        hash(window)
        taper(window, min(frame, 64))
    except (ValueError, TypeError, IndexError) as error:
        shown = repr(options["window"])[:40]
        raise InputError(
            f"--window {shown} is not one of SciPy's ({str(error).splitlines()[0][:80]});"
            " write it like hann, or like kaiser,8"
        ) from None
    return cast("Window", window)


def _weights(window: Any, frame: int) -> "Window":
    import numpy as np

    from gpugrid.operations.common.numbers import load_arrays
    from gpugrid.operations.fft.spec import WindowArray

    weights, *others = load_arrays(window)
    is_real = weights.dtype.kind in "biuf" and np.isfinite(weights).all()
    if others or weights.shape != (frame,) or not is_real:
        raise InputError(
            f"--window is {weights.dtype} in the shape {weights.shape}; give {frame} finite real"
            " numbers, one for each sample of a frame, or a name such as hann"
        )
    return WindowArray(weights.astype(np.float64).tobytes())
