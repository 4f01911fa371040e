"""The FFT kernels on the CPU."""

from typing import Any

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gpugrid.data.buffers import Bytes, Source
from gpugrid.operations.common.decoding import decode
from gpugrid.operations.fft.spec import Spec
from gpugrid.pipeline.lane import Lane
from gpugrid.units import KIB


class CpuKernels:
    """The FFT of one Spec, with SciPy."""

    piece_bytes: int | None = 512 * KIB  # stays in the cache from one pass to the next

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._weights = spec.weights()

    def rows(
        self, lane: Lane, source: Source, offset: int, size: int, frames: int
    ) -> tuple[NDArray[Any], NDArray[np.int64]]:
        spec = self.spec
        spectra = self._spectra(lane.upload(source, offset, size), frames)
        bad = np.array([np.count_nonzero(~np.isfinite(spectra[..., 0]))])
        if spec.power:
            with np.errstate(all="ignore"):
                spectra = spec.present(spectra.real**2 + spectra.imag**2)
        elif spec.output_roll:
            spectra = np.roll(spectra, spec.output_roll, -1)
        return np.ascontiguousarray(spectra), bad

    def sums(
        self, lane: Lane, source: Source, offset: int, size: int, frames: int, phase: int
    ) -> NDArray[np.float64]:
        spec = self.spec
        spectra = self._spectra(lane.upload(source, offset, size), frames)
        good = np.isfinite(spectra[..., 0])
        power = np.square(spectra.real, dtype=np.float64)
        power += np.square(spectra.imag, dtype=np.float64)
        power[~good] = 0
        combine = np.add if spec.reduction == "mean" else np.maximum
        starts = np.maximum(0, np.arange(spec.groups_in(phase, frames)) * spec.group - phase)
        sums = np.empty((spec.channels, starts.size, spec.bins + 1))
        if starts.size == 1:  # several times faster than reduceat
            sums[:, 0, :-1] = combine.reduce(power, axis=1)
        else:
            sums[..., :-1] = combine.reduceat(power, starts, axis=1)
        sums[..., -1] = np.add.reduceat(good, starts, axis=1, dtype=np.float64)
        return sums

    def _spectra(self, raw: Bytes, frames: int) -> NDArray[Any]:
        spec = self.spec
        samples = decode(raw, spec.format).reshape(-1, spec.stored_channels).T
        if spec.channel is not None:
            samples = samples[spec.channel : spec.channel + 1]
        if missing := spec.span(frames) - samples.shape[1]:
            samples = np.pad(samples, ((0, 0), (0, missing)))
        framed = sliding_window_view(samples, spec.length, axis=1)[:, :: spec.hop]
        if spec.detrend:
            with np.errstate(invalid="ignore"):
                means = framed.mean(-1, np.result_type(framed, float), keepdims=True)
                framed = (framed - means).astype(framed.dtype)
        if spec.input_roll:
            framed = np.roll(framed, -spec.input_roll, -1)
        if self._weights is not None:
            with np.errstate(invalid="ignore"):
                framed = framed * self._weights
        if spec.inverse:
            inverse = scipy.fft.irfft if spec.real_output else scipy.fft.ifft
            return np.asarray(inverse(framed, spec.size, norm="forward"))  # the weights hold 1/size
        return np.asarray((scipy.fft.fft if spec.two_sided else scipy.fft.rfft)(framed, spec.size))
