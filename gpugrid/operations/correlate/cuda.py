"""A group of templates on a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.buffers import Memory
from gpugrid.operations.common import cufft
from gpugrid.operations.correlate.backend import (
    FEW_PER_PAIR,
    GPU_BATCHES,
    Bounds,
    Indices,
    Matches,
    Pairs,
    TooManyCandidates,
)
from gpugrid.operations.correlate.channel import Excerpt
from gpugrid.operations.correlate.cuda_rows import CudaBounds, CudaRows, batch_of
from gpugrid.operations.correlate.launching import (
    EXACT,
    FACTS,
    FIRST_FOLDS,
    MATCH,
    SCREEN_TILE,
    THREADS,
    Launcher,
    launcher,
    row_points,
    struct,
    tiles_in,
)
from gpugrid.operations.correlate.spec import LEAST_BLOCK, Scoring
from gpugrid.operations.correlate.templates import TemplateGroup
from gpugrid.pipeline.lane import Lane, Shared
from gpugrid.readers.formats import format_of_dtype


class _Batch(NamedTuple):
    """Pairs that one inverse transform takes."""

    pairs: Pairs
    templates: Indices  # each of them once
    blocks: Indices  # for each pair, its place among the starts
    table: Any  # the kernels' Pair for each, on the device


class _Batches(NamedTuple):
    starts: Any  # of their blocks, on the device
    each: list[_Batch]


@dataclass(frozen=True)
class _Scored:
    """A batch of pairs after the inverse transform."""

    pairs: Pairs
    exact: np.void  # the kernels' struct
    arrays: tuple[Any, ...]  # that it points to


class CudaGroup:
    """A LoadedGroup that takes `points` of spectra at a time."""

    def __init__(self, raw: Any, group: TemplateGroup, scoring: Scoring, points: int) -> None:
        self._stored = Excerpt(raw, format_of_dtype(group.dtype), len(group) * group.width)
        self._group, self._scoring, self._blocking = group, scoring, group.blocking
        self._window = group.width if scoring.normalize == "pearson" else None
        self._points, self._batch = points, max(1, points // group.blocking.size)
        self._share = 1 if scoring.is_complex else 2  # templates in a spectrum of the screen
        self._spectra = Shared[Any](2)
        self._every_pair = Shared[_Batches](2)  # of a whole piece, and of a task's last

    def screen(self, lane: Lane, excerpt: Excerpt, starts: Indices) -> Bounds:
        xp, size, count, launch = lane.xp, self._blocking.size, len(starts), self._launcher(excerpt)
        blocks = self._blocks(lane, excerpt, xp.asarray(starts))
        spectra = xp.empty((count, size), np.complex64)
        launch.for_each("narrow_blocks", spectra.size, blocks.spectra, blocks.facts, spectra)
        prepared = self._spectra.get(lane, "screen", lambda: self._prepare(lane, launch))
        (templates, facts, roots), weights = prepared, blocks.scaled_weights
        tops = xp.zeros((self._share * len(templates), count), np.float32)
        folds = size // (row := row_points(size))

        def find_tops(rows: Any, first: int, row_count: int) -> None:
            inputs = spectra, count, rows, row_count, weights, roots
            grid = count * -(-row_count // SCREEN_TILE)
            launch("screen", grid, row // 32, *inputs, tops[self._share * first :])

        if folds == 1:
            find_tops(templates, 0, len(templates))
        else:
            batch = max(1, GPU_BATCHES * self._points // spectra.size)
            rows = xp.empty(batch * spectra.size, np.complex64)
            for first in range(0, len(templates), batch):
                number = len(some := templates[first : first + batch])
                threads = spectra.size // FIRST_FOLDS
                launch.for_each("multiply_and_fold", threads, spectra, some, number, rows)
                if folds > FIRST_FOLDS:
                    launch.for_each("fold_again", count * number * FIRST_FOLDS * row, rows)
                find_tops(rows, first, number * folds)
        return CudaBounds(launch, tops, blocks.facts, facts, self._group.width)

    def _prepare(self, lane: Lane, launch: Launcher) -> tuple[Any, Any, Any]:
        """The templates' spectra in single precision, their facts, and the fused kernel's roots."""
        xp, size, count, share = lane.xp, self._blocking.size, len(self._group), self._share
        spectra = xp.empty((-(-count // share), size), np.complex64)
        facts = xp.empty((count, FACTS.itemsize), np.uint8)
        for first in range(0, count, batch := max(2, self._batch)):
            which = np.arange(first, min(first + batch, count))
            rows = self._templates(lane, which, facts[first:])
            arguments = rows.spectra, rows.facts, len(which), spectra[first // share :]
            launch.for_each("narrow_templates", -(-len(which) // share) * size, *arguments)
        turns = np.arange(LEAST_BLOCK) / row_points(size)
        roots = xp.asarray(np.exp(2j * np.pi * turns).astype(np.complex64))
        return spectra, facts, roots

    def best(self, lane: Lane, excerpt: Excerpt, pairs: Pairs) -> Iterator[tuple[Pairs, Matches]]:
        for scored in self._exact(lane, excerpt, self._batches(lane, pairs), pairs.offsets):
            _, best = self._judge(lane, excerpt, scored, -np.inf)
            yield scored.pairs, self._matches(best, True)

    def candidates(
        self, lane: Lane, excerpt: Excerpt, pairs: Pairs, threshold: float, gaps: Indices, most: int
    ) -> Iterator[tuple[Pairs, Matches]]:
        launch, least = self._launcher(excerpt), np.float64(threshold)
        for scored in self._exact(lane, excerpt, self._batches(lane, pairs), pairs.offsets):
            scores, best = self._judge(lane, excerpt, scored, threshold)
            if best["count"].max() <= 1:
                yield scored.pairs, self._matches(best[best["count"] == 1], True)
                continue
            passed = int(best["count"].sum())
            step, largest = self._blocking.step, None
            own_gaps = np.minimum(gaps[scored.pairs.templates], step)
            thinning = lane.xp.asarray(np.column_stack([own_gaps, scored.pairs.columns(step)]))
            inputs = scores, least, thinning
            if passed > FEW_PER_PAIR * len(scores):
                for width in 0, *(2**n for n in range(int(own_gaps.max() - 1).bit_length())):
                    wider = lane.xp.empty(scores.shape, np.complex128)
                    launch.for_each("widen", scores.size, *inputs, width, largest, wider)
                    largest = wider
            room = min(passed, most)
            found = lane.xp.zeros((1 + room, MATCH.itemsize), np.uint8)
            launch.for_each("collect", scores.size, *inputs, largest, room, found)
            if (count := int(lane.fetch(found[0]).view(MATCH)["count"][0])) > room:
                raise TooManyCandidates
            matches = lane.fetch(found[: 1 + count]).view(MATCH)[1:, 0]
            yield scored.pairs, self._matches(matches, matches["count"] == 1)

    def scores(
        self, lane: Lane, excerpt: Excerpt, starts: Indices, offsets: range, is_rounded: bool
    ) -> Iterator[tuple[int, Any]]:
        # Counted from their first block, the pairs of equal pieces are the same.
        origin, count, columns = int(starts[0]), len(self._group), len(offsets)
        excerpt = excerpt._replace(first=excerpt.first - origin)
        offsets = range(offsets.start - origin, offsets.stop - origin, offsets.step)

        def every_pair() -> _Batches:
            templates = np.arange(count).repeat(len(starts))
            pairs = Pairs(templates, np.tile(starts - origin, count), offsets)
            return self._batches(lane, pairs, max(1, self._batch // len(starts)) * len(starts))

        batches = self._every_pair.get(lane, len(starts), every_pair)
        for scored in self._exact(lane, excerpt, batches, offsets):
            templates = scored.pairs.templates[:: len(starts)].tolist()
            out = lane.xp.empty((len(templates), columns), self._scoring.dtype)
            shape = len(starts), columns, offsets.step, int(is_rounded), out.size
            self._launcher(excerpt).for_each("store_scores", out.size, scored.exact, *shape, out)
            yield from zip(templates, out, strict=True)

    def _batches(self, lane: Lane, pairs: Pairs, most: int | None = None) -> _Batches:
        # Asking for counts makes np.unique sort, which here is several times quicker than hashing.
        starts, _ = np.unique(pairs.starts, return_counts=True)
        is_dense = len(pairs.starts) > 2 * GPU_BATCHES * self._batch
        is_dense &= self._blocking.size <= self._points
        batches = []
        for some in pairs.batches(most or self._batch * (GPU_BATCHES if is_dense else 1)):
            templates, places = np.unique(some.templates, return_inverse=True)
            blocks, lengths = starts.searchsorted(some.starts), self._group.lengths[some.templates]
            table = lane.xp.asarray(np.column_stack([blocks, places, some.starts, lengths]))
            batches.append(_Batch(some, templates, blocks, table))
        return _Batches(lane.xp.asarray(starts), batches)

    def _exact(
        self, lane: Lane, excerpt: Excerpt, batches: _Batches, offsets: range
    ) -> Iterator[_Scored]:
        size, launch = self._blocking.size, self._launcher(excerpt)
        blocks = self._blocks(lane, excerpt, batches.starts)
        if self._window:
            has_quiet = lane.fetch(blocks.facts).view(FACTS)["has_quiet"][:, 0] != 0
        for batch in batches.each:
            pairs, count = batch.pairs._replace(offsets=offsets), len(batch.blocks)
            spectra_of = partial(self._templates, lane, batch.templates)
            is_single = len(self._group) == 1  # as a filter's is, whose every piece needs it
            templates = self._spectra.get(lane, "exact", spectra_of) if is_single else spectra_of()
            scores = batch_of(lane, count, size, np.complex128)
            facts = blocks.facts, templates.facts
            arrays = batch.table, scores, *facts, blocks.weights, blocks.next_missing
            exact = struct(EXACT, *arrays, offsets.start, offsets.stop)
            launch.for_each("multiply", count * size, exact, blocks.spectra, templates.spectra)
            cufft.in_place(lane, scores, inverse=True)
            if self._window and (quiet := np.flatnonzero(has_quiet[batch.blocks])).size:
                self._score_on_cpu(lane, excerpt, pairs, quiet, scores)
            yield _Scored(pairs, exact, arrays)

    def _score_on_cpu(
        self, lane: Lane, excerpt: Excerpt, pairs: Pairs, chosen: Indices, scores: Any
    ) -> None:
        """Quiet windows are rare, and take several rounds, which only the CPU's code has."""
        from gpugrid.operations.correlate.cpu import CpuGroup  # late: SciPy is slow to load

        group = CpuGroup(lane.fetch(self._stored.raw), self._group, self._scoring, self._points)
        some = Pairs(pairs.templates[chosen], pairs.starts[chosen], pairs.offsets)
        batches = group.exact(excerpt._replace(raw=lane.fetch(excerpt.raw)), some)
        for pair, row in zip(chosen, (row for _, rows in batches for row in rows), strict=True):
            target = scores[int(pair), : len(row)].view(np.uint8)
            lane.upload_into(target, Memory(row.astype(np.complex128)), 0)

    def _judge(
        self, lane: Lane, excerpt: Excerpt, scored: _Scored, threshold: float
    ) -> tuple[Any, NDArray[np.void]]:
        """The scores as reported, on the device; and the best of each tile that passes."""
        scores = lane.xp.empty((len(scored.pairs.starts), self._blocking.step))
        best = lane.xp.empty((len(scores) * tiles_in(self._blocking), MATCH.itemsize), np.uint8)
        arguments = scored.exact, np.float64(threshold), scores, best
        self._launcher(excerpt)("judge", len(best), THREADS, *arguments)
        return scores, lane.fetch(best).view(MATCH)[:, 0]

    def _matches(self, found: NDArray[np.void], are_peaks: Any) -> Matches:
        pairs, columns = np.divmod(found["place"], self._blocking.step)
        return Matches(pairs, columns, found["score"], are_peaks)

    def _blocks(self, lane: Lane, excerpt: Excerpt, starts: Any) -> CudaRows:
        return CudaRows(lane, excerpt, starts, self._blocking, self._scoring, window=self._window)

    def _templates(self, lane: Lane, which: Indices, facts: Any = None) -> CudaRows:
        width = self._group.width
        arguments = self._stored, lane.xp.asarray(which * width), self._blocking, self._scoring
        return CudaRows(lane, *arguments, length=width, facts=facts)

    def _launcher(self, excerpt: Excerpt) -> Launcher:
        return launcher(excerpt.format, self._blocking, self._scoring)
