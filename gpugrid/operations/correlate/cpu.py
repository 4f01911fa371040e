"""A group of templates on the CPU."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from gpugrid.data.buffers import Bytes
from gpugrid.operations.correlate import peaks
from gpugrid.operations.correlate.backend import (
    FEW_PER_PAIR,
    TOLERANCE,
    Bounds,
    HostBounds,
    Indices,
    Matches,
    Pairs,
)
from gpugrid.operations.correlate.blocks import Blocks, norms, rows_of, spectra_of
from gpugrid.operations.correlate.channel import Excerpt
from gpugrid.operations.correlate.spec import Scoring
from gpugrid.operations.correlate.templates import TemplateGroup
from gpugrid.pipeline.lane import Lane


class CpuGroup:
    """A LoadedGroup that takes `points` of spectra at a time."""

    def __init__(self, raw: Bytes, group: TemplateGroup, scoring: Scoring, points: int) -> None:
        self._rows = raw.view(group.dtype).reshape(len(group), group.width)
        self._group, self._scoring, self._blocking = group, scoring, group.blocking
        self._batch = max(1, points // group.blocking.size)
        self._lock = threading.Lock()
        self._screening: tuple[NDArray[Any], NDArray[Any], float] | None = None

    def screen(self, lane: Lane, excerpt: Excerpt, starts: Indices) -> Bounds:
        with self._lock:
            templates, gains, largest_sum = self._screening = self._screening or self._prepare()
        blocks, (size, step) = self._blocks(excerpt, starts, True), self._blocking
        # Scaled to stay well inside the range of single precision.
        scales = np.where(blocks.norms > 0, blocks.norms, 1)
        spectra = (blocks.spectra * (1 / size / scales)[:, None]).astype(np.complex64)
        slack = TOLERANCE * (blocks.spreads + blocks.levels * (largest_sum + TOLERANCE))
        weights = None
        if blocks.weights is not None:
            weights = (blocks.weights * scales[:, None]).astype(np.float32)
            slack, scales = slack * blocks.weights.max(axis=1), np.ones(1)
        tops, products = [], np.empty_like(spectra)
        for template in templates:
            np.multiply(spectra, template, out=products)
            scores = scipy.fft.ifft(products, norm="forward", overwrite_x=True)[:, :step]
            for part in [scores] if self._scoring.is_complex else (scores.real, scores.imag):
                values = abs(part) if self._scoring.is_complex or self._scoring.absolute else part
                tops.append((values if weights is None else values * weights).max(axis=1))
        bounds = (np.array(tops[: len(gains)]) * scales + slack) * gains[:, None]
        bounds[:, blocks.has_quiet] = np.inf
        return HostBounds(bounds)

    def _prepare(self) -> tuple[NDArray[Any], NDArray[Any], float]:
        """The screen's spectra, the templates' gains, and the largest sum of a template.

        Two real templates share a spectrum, and come out as the real and the imaginary part.
        """
        spectra, gains, sums = [], [], []
        for first in range(0, len(self._rows), 2 * self._batch):
            rows, some_gains = self._unit_rows(slice(first, first + 2 * self._batch))
            gains.append(some_gains)
            sums.append(abs(rows.sum(axis=1)).max())
            if not self._scoring.is_complex:
                rows = np.pad(rows, ((0, len(rows) % 2), (0, 0)))
                rows = rows[0::2] - 1j * rows[1::2]
            spectra.append(spectra_of(rows, self._blocking.size, True).astype(np.complex64).conj())
        return np.concatenate(spectra), np.concatenate(gains), max(sums)

    def best(self, lane: Lane, excerpt: Excerpt, pairs: Pairs) -> Iterator[tuple[Pairs, Matches]]:
        for batch, scores, values in self._judged(excerpt, pairs):
            at = np.arange(len(values)), values.argmax(axis=1)
            yield batch, Matches(*at, scores[at])

    def candidates(
        self, lane: Lane, excerpt: Excerpt, pairs: Pairs, threshold: float, gaps: Indices, most: int
    ) -> Iterator[tuple[Pairs, Matches]]:
        for batch, scores, values in self._judged(excerpt, pairs):
            kept, are_peaks = ~np.isnan(scores), np.ones(values.shape, bool)
            kept &= values >= threshold
            if kept.sum() > FEW_PER_PAIR * len(values):
                values[~kept], edges = -np.inf, batch.columns(self._blocking.step)
                for gap in np.unique(gaps[batch.templates]):
                    rows = gaps[batch.templates] == gap
                    are_peaks[rows], kept[rows] = peaks.thin_rows(
                        values[rows], int(gap), edges[rows]
                    )
            rows, columns = np.nonzero(kept)
            yield batch, Matches(rows, columns, scores[kept], are_peaks[kept])

    def scores(
        self, lane: Lane, excerpt: Excerpt, starts: Indices, offsets: range, is_rounded: bool
    ) -> Iterator[tuple[int, Any]]:
        scoring, blocks = self._scoring, self._blocks(excerpt, starts, self._scoring.is_complex)
        kept = slice(offsets.start - starts[0], offsets.stop - starts[0], offsets.step)
        for index in range(len(self._rows)):
            scores = self._score(blocks, np.arange(len(starts)), np.full(len(starts), index))
            parts = np.ascontiguousarray(scores.reshape(-1)[kept]).view(float)
            parts = scoring.rounded(parts) if is_rounded else parts.astype(scoring.real_dtype)
            yield index, parts.view(scoring.dtype)

    def exact(self, excerpt: Excerpt, pairs: Pairs) -> Iterator[tuple[Pairs, NDArray[Any]]]:
        """Every score of the pairs' blocks, in double precision."""
        starts = np.unique(pairs.starts)
        blocks = self._blocks(excerpt, starts, self._scoring.is_complex)
        for batch in pairs.batches(self._batch):
            yield batch, self._score(blocks, starts.searchsorted(batch.starts), batch.templates)

    def _judged(self, excerpt: Excerpt, pairs: Pairs) -> Iterator[tuple[Pairs, Any, Any]]:
        """The scores as reported, NaN outside the offsets; and as compared, with -inf for NaN."""
        scoring = self._scoring
        for batch, exact in self.exact(excerpt, pairs):
            scores = scoring.rounded(abs(exact) if scoring.is_complex else exact)
            for row, (first, stop) in zip(scores, batch.columns(self._blocking.step), strict=True):
                row[:first] = row[stop:] = np.nan
            yield batch, scores, np.fmax(scoring.judged(scores), -np.inf)

    def _score(self, blocks: Blocks, rows: Indices, templates: Indices) -> NDArray[Any]:
        distinct, places = np.unique(templates, return_inverse=True)
        size, (units, gains) = self._blocking.size, self._unit_rows(distinct)
        spectra = spectra_of(units * (gains / size)[:, None], size, self._scoring.is_complex).conj()
        return blocks.scores(rows, spectra[places], gains[places], self._group.lengths[templates])

    def _blocks(self, excerpt: Excerpt, starts: Indices, is_complex: bool) -> Blocks:
        window = self._group.width if self._scoring.normalize == "pearson" else None
        samples = rows_of(excerpt, starts, self._blocking.size)
        return Blocks(samples, self._blocking, is_complex, window)

    def _unit_rows(self, which: Any) -> tuple[NDArray[Any], NDArray[np.float64]]:
        """Those templates as doubles of norm 1, and the gains that their scores then need."""
        rows = self._rows[which].astype(complex if self._rows.dtype.kind == "c" else float)
        if self._scoring.normalize == "pearson":
            for _ in range(2):  # the second takes what rounding left of a large mean
                rows -= rows.mean(axis=1, keepdims=True)
        gains = norms(rows)
        rows *= 1 / np.where(gains > 0, gains, 1)[:, None]
        return rows, gains if self._scoring.normalize == "none" else np.ones_like(gains)
