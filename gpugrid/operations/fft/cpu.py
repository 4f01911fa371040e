"""The FFT kernels on the CPU."""

from typing import Any

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gpugrid.data.buffers import Bytes, Source
from gpugrid.operations.fft.spec import Spec
from gpugrid.pipeline.lane import Lane
from gpugrid.samples import SampleFormat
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
        framed = sliding_window_view(samples, spec.size, axis=1)[:, :: spec.hop]
        if spec.input_roll:
            framed = np.roll(framed, -spec.input_roll, -1)
        if self._weights is not None:
            with np.errstate(invalid="ignore"):
                framed = framed * self._weights
        if spec.inverse:
            return np.asarray(scipy.fft.ifft(framed, norm="forward"))  # 1/size is in the weights
        return np.asarray(scipy.fft.fft(framed) if spec.two_sided else scipy.fft.rfft(framed))


def decode(raw: Bytes, stored: SampleFormat) -> NDArray[Any]:
    """Stored bytes as floats, real or complex, with integers scaled to ±1."""
    order = ">" if stored.big_endian else "<"
    if stored.kind == "float":
        values = raw.view(f"{order}f{stored.width}")
        values = values.astype(np.float64 if stored.is_double else np.float32, copy=False)
    else:
        values = _integers(raw, stored, order).astype(np.float32)
        if stored.zero:
            values -= stored.zero
        values *= 1 / stored.full_scale
    return values.view(f"c{2 * values.itemsize}") if stored.is_complex else values


def _integers(raw: Bytes, stored: SampleFormat, order: str) -> NDArray[Any]:
    if stored.kind in ("ulaw", "alaw"):
        return np.asarray(_g711_table(stored.kind)[raw])
    code = "i" if stored.kind == "int" else "u"
    if stored.width in (1, 2, 4, 8):
        return raw.view(f"{order}{code}{stored.width}")
    # Put the bytes at the top of a wider integer, so that shifting down extends the sign.
    wide = np.zeros((raw.size // stored.width, 8), np.uint8)
    top = slice(stored.width) if stored.big_endian else slice(8 - stored.width, None)
    wide[:, top] = raw.reshape(-1, stored.width)
    return np.asarray(wide.reshape(-1).view(f"{order}{code}8") >> (64 - 8 * stored.width))


def _g711_table(law: str) -> NDArray[Any]:
    code = np.arange(256) ^ (0xFF if law == "ulaw" else 0x55)
    exponent, mantissa, top_bit = (code >> 4) & 7, code & 15, code >> 7
    biased = (8 * mantissa + 132) << exponent
    magnitude = 132 - biased if law == "ulaw" else np.where(exponent, biased, 16 * mantissa + 8)
    return np.asarray(np.where(top_bit, magnitude, -magnitude))
