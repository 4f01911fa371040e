"""Timing, and the table that a benchmark prints."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.buffers import as_bytes
from gpugrid.errors import JobError
from gpugrid.units import MIB


@dataclass(frozen=True)
class Figure:
    """One measurement of ours, beside a peer's from the same run or beside a limit."""

    case: str
    ours: float
    unit: str
    peer: str
    theirs: float
    at_least: float | None = None  # targets for ours / theirs
    at_most: float | None = None

    def __str__(self) -> str:
        ratio = self.ours / self.theirs
        line = f"{self.case:<42}{_digits(self.ours)} {self.unit:<5}"
        line += f"{self.peer:>26}{_digits(self.theirs)}{ratio:8.2f}×"
        if self.at_least is not None:
            return f"{line}  ≥ {self.at_least:g}×: {'met' if ratio >= self.at_least else 'MISSED'}"
        if self.at_most is not None:
            return f"{line}  ≤ {self.at_most:g}×: {'met' if ratio <= self.at_most else 'MISSED'}"
        return line


def _digits(value: float) -> str:
    return f"{value:8.3g}" if value < 100 else f"{value:8.0f}"


def seconds(action: Callable[[], object]) -> float:
    """How long one call takes. Freeing its result is not counted."""
    start = time.perf_counter()
    result = action()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def gbps(size_bytes: int, action: Callable[[], object], runs: int = 3) -> float:
    """The median rate. Warm up first."""
    return size_bytes / statistics.median(seconds(action) for _ in range(runs)) / 1e9


def fill_with_noise(array: NDArray[np.complex64]) -> None:
    """A block of noise repeated, with a period that no chunk size shares."""
    data = as_bytes(array).view(np.float32)
    noise = np.random.default_rng(0).standard_normal(4 * MIB + 6, np.float32)
    for start in range(0, data.size, noise.size):
        data[start : start + noise.size] = noise[: data.size - start]


def check_close(what: str, actual: NDArray[np.generic], expected: NDArray[np.generic]) -> None:
    error = np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)
    if not error <= 1e-4:
        raise JobError(f"{what} is wrong (relative error {error:.1e}), so its time means nothing")
