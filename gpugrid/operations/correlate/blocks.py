"""Overlap-save in double precision, on the CPU."""

from typing import Any

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from gpugrid.operations.common.decoding import decode
from gpugrid.operations.correlate.backend import QUIET, ROUNDING, Indices
from gpugrid.operations.correlate.channel import Excerpt
from gpugrid.operations.correlate.spec import Blocking


def rows_of(excerpt: Excerpt, starts: Indices, size: int) -> NDArray[Any]:
    """The `size` samples of each block, as doubles."""
    rows = np.empty((len(starts), size), complex if excerpt.format.is_complex else float)
    width = excerpt.format.sample_bytes
    samples = excerpt.raw.view(f"V{width}")[excerpt.channel :: excerpt.stored_channels]
    for row, start in zip(rows, starts - excerpt.first, strict=True):
        stored = np.ascontiguousarray(samples[max(0, start) : max(0, start + size)])
        present = decode(stored.view(np.uint8), excerpt.format)
        zeros = max(0, -start)
        row[:zeros], row[zeros + len(present) :] = 0, np.nan
        row[zeros : zeros + len(present)] = present
    return rows


def norms(rows: NDArray[Any]) -> NDArray[np.float64]:
    parts = rows.view(float)
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", parts, parts)))


def spectra_of(rows: NDArray[Any], size: int, is_complex: bool) -> NDArray[np.complex128]:
    """One-sided, unless `is_complex`."""
    return np.asarray((scipy.fft.fft if is_complex else scipy.fft.rfft)(rows, size))


class Blocks:
    """The spectra of some blocks of samples, ready to be scored against templates.

    With `window`, the length of the templates, the scores are Pearson's, and are 0 where the
    mask `wanted` is false.
    """

    def __init__(
        self,
        samples: NDArray[Any],
        blocking: Blocking,
        is_complex: bool,
        window: int | None,
        wanted: NDArray[np.bool_] | None = None,
    ) -> None:
        self._blocking, self._is_complex = blocking, is_complex
        means = samples.mean(axis=1)
        self._missing = None  # how many of a block's first 0, 1, 2... samples are not finite
        if np.isfinite(means).all():
            centred = samples - means[:, None]
        else:  # such samples count as the mean, so that they make no step
            finite = np.isfinite(samples)
            self._missing = np.pad((~finite).cumsum(axis=1, dtype=np.int32), ((0, 0), (1, 0)))
            means = np.where(finite, samples, 0).sum(axis=1) / np.maximum(finite.sum(axis=1), 1)
            centred = np.where(finite, samples - means[:, None], 0)
        self.spreads = norms(centred)
        self.spectra = spectra_of(centred, blocking.size, is_complex)
        self.weights: NDArray[np.float64] | None = None  # that each offset's score is multiplied by
        self.has_quiet: Any = np.zeros(len(samples), bool)
        if window is None:
            self.spectra[:, 0] += means * blocking.size
            self.levels = abs(means)
        else:
            self.levels = np.zeros(len(samples))
            self._weigh(samples, window, wanted)
        self.norms = np.hypot(self.spreads, self.levels * blocking.size**0.5)

    def scores(
        self, rows: Indices, spectra: NDArray[Any], gains: NDArray[Any], lengths: Indices
    ) -> NDArray[Any]:
        """Block `rows[i]` against the template with `spectra[i]`, `gains[i]` and `lengths[i]`.

        A window that holds a NaN or an infinity, or runs past the end, scores NaN.
        """
        scores, step = self._finite_scores(rows, spectra, gains), self._blocking.step
        if self._missing is not None:
            for pair in np.flatnonzero(self._missing[rows, -1]):
                missing = self._missing[rows[pair]]
                scores[pair, missing[lengths[pair] :][:step] > missing[:step]] = np.nan
        return scores

    def _finite_scores(
        self, rows: Indices, spectra: NDArray[Any], gains: NDArray[Any]
    ) -> NDArray[Any]:
        (size, step), products = self._blocking, self.spectra[rows]
        products *= spectra
        inverse = scipy.fft.ifft if self._is_complex else scipy.fft.irfft
        scores: NDArray[Any] = inverse(products, size, norm="forward", overwrite_x=True)[:, :step]
        parts = scores.view(float)
        np.copyto(parts, 0, where=abs(parts) <= (ROUNDING * self.norms[rows] * gains)[:, None])
        if self.weights is not None:
            scores *= self.weights[rows]
        if (pairs := np.flatnonzero(self.has_quiet[rows])).size:
            inner = np.cumsum(self.has_quiet)[rows[pairs]] - 1
            scores[pairs] += self._quiet._finite_scores(inner, spectra[pairs], gains[pairs])
        return scores

    def _weigh(self, samples: NDArray[Any], window: int, wanted: NDArray[np.bool_] | None) -> None:
        """Set the weights. Quiet windows get blocks of their own, without the loud samples."""
        size, step = self._blocking
        spreads = window_spreads(samples, window, step)
        if wanted is not None:
            spreads[~wanted] = 0
        heard = spreads > QUIET * self.spreads[:, None]
        self.weights = 1 / np.where(heard, spreads, np.inf)
        quiet = (spreads > 0) & ~heard
        # If none of the wanted windows was heard, another round would hear none either.
        self.has_quiet = quiet.any(axis=1) & (wanted is None or heard.any(axis=1))
        if self.has_quiet.any():
            quiet = quiet[self.has_quiet]
            begun = np.pad(quiet, ((0, 0), (window, size - step))).cumsum(axis=1)
            kept = np.where(begun[:, window:] > begun[:, :size], samples[self.has_quiet], np.nan)
            self._quiet: Blocks = Blocks(kept, self._blocking, self._is_complex, window, quiet)


def window_spreads(samples: NDArray[Any], length: int, count: int) -> NDArray[np.float64]:
    """The norm, about its own mean, of each row's first `count` windows of `length` samples.

    A row is cut into pieces of `length`, so a window is the end of one and the start of the next.
    Both are summed outwards from the cut, as differences from the sample before it. No sum holds
    a sample from outside its window, so a burst or a NaN stays there, and a flat window gives 0.
    """
    pieces = -(-count // length)
    width = (pieces + 1) * length
    padded = np.pad(samples[:, :width], ((0, 0), (0, max(0, width - samples.shape[1]))))
    cut = padded.reshape(len(samples), pieces + 1, length)
    last = cut[:, :-1, -1:]
    before, after = cut[:, :-1, ::-1] - last, cut[:, 1:, :-1] - last

    def total(backwards: Any, forwards: Any) -> Any:
        sums = backwards.cumsum(axis=2)[..., ::-1]
        sums[..., 1:] += forwards.cumsum(axis=2)
        return sums

    def square(values: Any) -> Any:
        return values.real**2 + values.imag**2 if values.dtype.kind == "c" else values * values

    energy = total(square(before), square(after)) - square(total(before, after)) / length
    return np.asarray(np.sqrt(np.maximum(energy, 0)).reshape(len(samples), -1)[:, :count])
