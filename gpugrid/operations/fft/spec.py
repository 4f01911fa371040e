"""What to compute, and the arithmetic of frames that follows from it."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gpugrid.samples import SampleFormat

MAX_SIZE = 2**24
# Decoding and overlap enlarge a chunk on the device: by this much at most.
_GROWTH = 4

Reduction = Literal["mean", "max"]


@dataclass(frozen=True)
class WindowArray:
    """A window that was given as its weights."""

    doubles: bytes


Window = str | tuple[Any, ...] | WindowArray  # the first two as SciPy names it


@dataclass(frozen=True)
class Spec:
    """One kind of transform. Frame `i` is samples ``[i * hop, i * hop + length)``, zero-padded."""

    size: int
    hop: int
    format: SampleFormat
    stored_channels: int = 1
    channel: int | None = None  # None for all of them
    window: Window | None = None
    inverse: bool = False
    shift: bool = False
    power: bool = False
    reduction: Reduction | None = None  # of the power, over each group of frames
    group: int = 2**62  # frames in a group
    scale: float = 1.0  # of the power
    doubled: bool = False  # each bin also counts its negative twin
    db: bool = False
    frame: int | None = None  # the samples in a frame, if fewer than the size
    detrend: bool = False
    real_output: bool = False  # of an inverse transform, whose input is one-sided

    @property
    def length(self) -> int:
        return self.frame or self.size

    @property
    def points(self) -> int:
        """The length of a transform's input, padding included."""
        return self.size // 2 + 1 if self.real_output else self.size

    @property
    def channels(self) -> int:
        return self.stored_channels if self.channel is None else 1

    @property
    def stride_bytes(self) -> int:
        return self.format.sample_bytes * self.stored_channels

    @property
    def two_sided(self) -> bool:
        return self.format.is_complex or self.inverse

    @property
    def bins(self) -> int:
        return self.size if self.two_sided else self.size // 2 + 1

    @property
    def real_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64 if self.format.is_double else np.float32)

    @property
    def complex_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.complex128 if self.format.is_double else np.complex64)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.real_dtype if self.power or self.real_output else self.complex_dtype

    @property
    def row_bytes(self) -> int:
        return self.bins * self.dtype.itemsize

    @property
    def frame_bytes(self) -> int:
        """One frame's spectra on the device."""
        return self.channels * self.bins * self.complex_dtype.itemsize

    @property
    def input_roll(self) -> int:
        """An inverse transform takes its input shifted, so that it undoes a forward one."""
        return self.size // 2 if self.shift and self.inverse else 0

    @property
    def output_roll(self) -> int:
        return self.size // 2 if self.shift and self.two_sided and not self.inverse else 0

    def frames_in(self, samples: int, pad: bool) -> int:
        whole = max(0, (samples - self.length) // self.hop + 1)
        uncovered = samples > max(self.span(whole), whole * self.hop)
        return whole + (pad and uncovered)

    def start(self, frame: int) -> int:
        return frame * self.hop

    def span(self, frames: int) -> int:
        """The samples from the start of a run of frames to its end."""
        return (frames - 1) * self.hop + self.length if frames else 0

    def chunk_frames(self, chunk_bytes: int) -> int:
        by_input = chunk_bytes // (self.hop * self.stride_bytes)
        if self.length > self.hop:  # the last frame sticks out
            by_input = self.frames_in(chunk_bytes // self.stride_bytes, pad=False) or by_input
        return max(1, min(by_input, _GROWTH * chunk_bytes // self.frame_bytes))

    def groups_in(self, first: int, frames: int) -> int:
        return (first + frames - 1) // self.group - first // self.group + 1

    def weights(self) -> NDArray[Any] | None:
        """What each frame is multiplied by, or None for 1."""
        if self.window is None and not self.inverse:
            return None
        weights = np.ones(self.length) if self.window is None else taper(self.window, self.length)
        return (weights / (self.size if self.inverse else 1)).astype(self.real_dtype)

    def present(self, power: NDArray[Any]) -> NDArray[Any]:
        """Scale and order raw power, whose last axis is bins. It may change `power`."""
        if self.scale != 1:
            power *= self.scale
        if self.doubled:
            power[..., 1 : (self.size + 1) // 2] *= 2
        if self.db:
            power = 10 * np.log10(np.maximum(power, np.finfo(self.real_dtype).tiny))
        return np.roll(power, self.output_roll, -1) if self.output_roll else power


@functools.lru_cache(maxsize=1)
def taper(window: Window, size: int) -> NDArray[np.float64]:
    if isinstance(window, WindowArray):
        return np.frombuffer(window.doubles)
    from scipy.signal import get_window  # late: it takes half a second

    return np.asarray(get_window(window, size), np.float64)
