"""Blocks and templates on a GPU, as spectra in double precision; and the screen's bounds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.operations.common import cufft
from gpugrid.operations.correlate.backend import Indices
from gpugrid.operations.correlate.channel import Excerpt
from gpugrid.operations.correlate.launching import (
    EXCERPT,
    FACTS,
    SCREENED,
    Launcher,
    launcher,
    struct,
)
from gpugrid.operations.correlate.spec import Blocking, Scoring
from gpugrid.pipeline.lane import Lane

_LEAST_BATCH_POINTS = 2**20
_FIRST_FETCH = 2048


def batch_of(lane: Lane, rows: int, size: int, dtype: Any) -> Any:
    """Room for at least `rows`. cuFFT needs a plan for each number of rows, so few occur."""
    count = max(1 << (rows - 1).bit_length(), _LEAST_BATCH_POINTS // size)
    return lane.xp.empty((count, size), dtype)


class CudaRows:
    """The spectra of whole blocks, or of templates of `length`, whose `starts` are on the device.

    Blocks get Pearson's weights for a `window` of that length. Nothing here waits for the device.
    """

    def __init__(
        self,
        lane: Lane,
        excerpt: Excerpt,
        starts: Any,
        blocking: Blocking,
        scoring: Scoring,
        *,
        length: int | None = None,
        window: int | None = None,
        facts: Any = None,
    ) -> None:
        xp, count, (size, step) = lane.xp, len(starts), blocking
        launch = launcher(excerpt.format, blocking, scoring)
        stored = struct(EXCERPT, excerpt.raw, *excerpt[2:])
        self.spectra = batch_of(lane, count, size, np.complex128)
        self.facts = xp.empty((count, FACTS.itemsize), np.uint8) if facts is None else facts
        self.next_missing = None if length else xp.empty((count, step), np.int32)
        self.weights = self.scaled_weights = None
        outputs = self.spectra, self.facts, self.next_missing
        inputs = stored, starts, length or size, size, step
        launch("load_rows", count, min(512, size // 16), *inputs, *outputs)
        if window:
            self.weights = xp.empty((count, step), np.float64)
            self.scaled_weights = xp.empty((count, step), np.float32)
            threads = min(512, 1 << window.bit_length() // 2)  # about as many as each has offsets
            outputs = xp.empty((count, step, 3)), self.facts, self.weights
            grid = count * -(-step // window)
            weighing = stored, starts, window, step, *outputs, self.scaled_weights
            launch("weigh", grid, threads, *weighing)
        cufft.in_place(lane, self.spectra, inverse=False)


class CudaBounds:
    """Bounds that stay on the device, as there is one for every few hundred scores."""

    def __init__(
        self, launch: Launcher, tops: Any, blocks: Any, templates: Any, length: int
    ) -> None:
        self._launch, self._arrays = launch, (tops, blocks, templates)
        self._templates, self._blocks = len(templates), len(blocks)
        self._screened = struct(SCREENED, *self._arrays, len(blocks), length)

    def highest(self, lane: Lane) -> NDArray[np.float64]:
        highest = lane.xp.zeros(self._templates)
        self._launch("find_highest", self._templates, 64, self._screened, highest)
        return lane.fetch(highest)

    def between(self, lane: Lane, low: NDArray[Any], high: NDArray[Any]) -> tuple[Indices, Indices]:
        limits = lane.xp.asarray(np.column_stack([low, high]))
        found = lane.xp.zeros(1 + self._templates * self._blocks, np.int64)
        self._launch("choose_pairs", self._templates, 64, self._screened, limits, found)
        some = lane.fetch(found[:_FIRST_FETCH])
        if (count := int(some[0])) >= _FIRST_FETCH:
            some = lane.fetch(found[: 1 + count])
        templates, blocks = np.divmod(np.sort(some[1 : 1 + count]), self._blocks)
        return templates, blocks
