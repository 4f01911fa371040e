"""A made-up radio band, taken through a grid and checked against NumPy."""

import itertools
import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gpugrid.client.summary import describe
from gpugrid.errors import JobError
from gpugrid.grid import Grid
from gpugrid.units import format_size

_RATE_HZ = 2.4e6
_CENTER_HZ = 433.92e6
_SAMPLES = 2**22
_SIZE = 1024
_TOLERANCE = 1e-5


def run_demo(grid: Grid, plot: str | None, force: bool) -> Iterator[str]:
    """Yields a line for each step."""
    signal = _band()
    yield f"made {format_size(signal.nbytes)} of I/Q samples: a carrier, a sweep and a hopper"
    plot = plot or _free_name()
    spectra = grid.fft(
        signal, _SIZE, window="hann", rate=_RATE_HZ, center=_CENTER_HZ, plot=plot, force=force
    )
    yield f"{len(spectra)} FFTs of {_SIZE} points: {describe(grid.summary)[0]}"
    expected = np.fft.fft(signal.reshape(-1, _SIZE) * np.hanning(_SIZE + 1)[:-1])
    error = np.linalg.norm(spectra - expected) / np.linalg.norm(expected)
    if not error <= _TOLERANCE:
        raise JobError(f"the spectra differ from NumPy's by {error:.1e}; run `gpugrid calibrate`")
    yield f"correct: relative error {error:.1e} against NumPy in double precision"
    yield f"drew {plot}"


def _band() -> NDArray[np.complex64]:
    random = np.random.default_rng(0)
    progress = np.linspace(0, 1, _SAMPLES)
    channel = random.integers(0, 6, 24)[(progress * 23.999).astype(int)]
    signal = 0.02 * random.standard_normal(2 * _SAMPLES, np.float32).view(np.complex64)
    for amplitude, cycles_per_sample in (
        (0.3, np.full(_SAMPLES, -0.38)),
        (0.2, -0.12 + 0.17 * np.sin(4 * np.pi * progress)),
        (0.2, 0.16 + 0.05 * channel),
    ):
        signal += amplitude * np.exp(2j * np.pi * np.cumsum(cycles_per_sample))
    return signal


def _free_name() -> str:
    names = (f"gpugrid-demo{f'-{n}' if n > 1 else ''}.png" for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
