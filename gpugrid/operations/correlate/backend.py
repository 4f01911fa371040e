"""What a back end does with a group of templates, once it has loaded them.

Nearly all of a search is the screen: in single precision, it bounds each template's scores in each
block. Only the pairs that might hold a result are then scored, in double precision.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpugrid.operations.correlate.channel import Excerpt
from gpugrid.pipeline.lane import Lane

# As shares of the norm of a block, times a template's. No score exceeds that product.
TOLERANCE = 2e-5  # the screen errs by a tenth of this at most
ROUNDING = 1e-15  # a smaller score is only rounding in the transforms, and becomes 0
QUIET = 1e-10  # a window with a smaller norm would drown in that rounding

GPU_BATCHES = 4  # that a GPU takes together where there are many, to spare Python
FEW_PER_PAIR = 16  # candidates that are cheaper to pass on than to thin at once

Indices = NDArray[np.int64]


class TooManyCandidates(Exception):
    """A task has found more than it may hold."""


class Pairs(NamedTuple):
    """Pairs of a template and a block, of which only the `offsets` count."""

    templates: Indices  # ascending places in their group
    starts: Indices  # the offset of each block's first score
    offsets: range

    def columns(self, step: int) -> Indices:
        """For each pair, the first column that counts, and where they end."""
        edges = np.array([self.offsets.start, self.offsets.stop])
        return np.asarray(np.clip(edges - self.starts[:, None], 0, step))

    def batches(self, most: int) -> Iterator["Pairs"]:
        for first in range(0, len(self.starts), most):
            some = slice(first, first + most)
            yield Pairs(self.templates[some], self.starts[some], self.offsets)


class Matches(NamedTuple):
    """Some scores of some Pairs. A complex score has become its magnitude."""

    pairs: Indices
    columns: Indices  # within their blocks
    scores: NDArray[Any]
    are_peaks: NDArray[np.bool_] | bool = True  # as far as their own blocks tell


class Bounds(Protocol):
    """For each template and each of some blocks, what no score there exceeds."""

    def highest(self, lane: Lane) -> NDArray[np.float64]:
        """For each template."""

    def between(self, lane: Lane, low: NDArray[Any], high: NDArray[Any]) -> tuple[Indices, Indices]:
        """The templates and blocks whose bound reaches the template's `low`, but not its `high`.

        Nothing reaches NaN.
        """


class HostBounds:
    """Bounds in an array of (templates, blocks)."""

    def __init__(self, bounds: NDArray[np.float64]) -> None:
        self._bounds = np.where(np.isnan(bounds), np.inf, bounds)

    def highest(self, lane: Lane) -> NDArray[np.float64]:
        return np.asarray(self._bounds.max(axis=1))

    def between(self, lane: Lane, low: NDArray[Any], high: NDArray[Any]) -> tuple[Indices, Indices]:
        chosen = (self._bounds >= low[:, None]) & ~(self._bounds >= high[:, None])
        templates, blocks = np.nonzero(chosen)
        return templates, blocks


class LoadedGroup(Protocol):
    """A group of templates on a device. Any lane may use it."""

    def screen(self, lane: Lane, excerpt: Excerpt, starts: Indices) -> Bounds:
        """The bounds may be used once the lane's stream has drained."""

    def best(self, lane: Lane, excerpt: Excerpt, pairs: Pairs) -> Iterator[tuple[Pairs, Matches]]:
        """Among the matches is each pair's earliest best score that is not NaN."""

    def candidates(
        self, lane: Lane, excerpt: Excerpt, pairs: Pairs, threshold: float, gaps: Indices, most: int
    ) -> Iterator[tuple[Pairs, Matches]]:
        """Candidates for peaks. It may raise TooManyCandidates rather than give over `most`."""

    def scores(
        self, lane: Lane, excerpt: Excerpt, starts: Indices, offsets: range, is_rounded: bool
    ) -> Iterator[tuple[int, Any]]:
        """Each template, with a device array of its scores at `offsets`, which the blocks hold."""
