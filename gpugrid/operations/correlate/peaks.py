"""Finding peaks piece by piece, so that the result does not depend on where the pieces end.

A piece keeps its own peaks, and also each score near one of its ends that could beat a peak of the
next piece. Joining pieces is then the same step again, on those few candidates.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpugrid.operations.correlate.spec import Scoring

CANDIDATE = np.dtype([("template", "i8"), ("offset", "i8"), ("score", "f8"), ("is_peak", "?")])
Candidates: TypeAlias = NDArray[np.void]


def joined(pieces: list[Candidates]) -> Candidates:
    return np.concatenate([np.empty(0, CANDIDATE), *pieces])


def thin_rows(values: Any, gap: int, columns: NDArray[np.int64]) -> tuple[Any, Any]:
    """Masks of the peaks in each row, and of the candidates. Scores that fail are -inf.

    `columns` says where each row's piece starts and ends.
    """
    count = values.shape[1]
    if not (gap := min(gap, count)):
        return values > -np.inf, values > -np.inf
    # largest[:, i] becomes the largest of the `gap` values before values[:, i].
    largest, width = np.pad(values, ((0, 0), (gap, gap)), constant_values=-np.inf), 1
    while shift := min(width, gap - width):
        largest, width = np.maximum(largest[:, :-shift], largest[:, shift:]), width + shift
    before, after, place = largest[:, :count], largest[:, gap + 1 :], np.arange(count)
    return _verdicts(
        values, before, after, place - gap < columns[:, :1], place + gap >= columns[:, 1:]
    )


def thin(
    found: Candidates, scoring: Scoring, gaps: NDArray[np.int64], start: float, stop: float
) -> Candidates:
    """The candidates of the offsets from `start` to `stop`, given those of its pieces."""
    if not len(found):
        return found
    found = found[np.lexsort((found["offset"], found["template"]))]
    offsets, values = found["offset"], scoring.judged(found["score"])
    gap = gaps[found["template"]]
    # One ascending key, with the templates too far apart to meet.
    span = int(np.ptp(offsets)) + 1
    keys, reach = found["template"] * 2 * span + offsets, np.minimum(gap, span)
    place = np.arange(len(found))
    before = _largest(values, np.searchsorted(keys, keys - reach), place)
    after = _largest(values, place + 1, np.searchsorted(keys, keys + reach, "right"))
    near = offsets - gap < start, offsets + gap >= stop
    peaks, kept = _verdicts(values, before, after, *near, found["is_peak"])
    found["is_peak"] = peaks
    return np.asarray(found[kept])


def best(found: Candidates, scoring: Scoring) -> Candidates:
    """Each template's best candidate, the earliest of equals, in the order of the templates."""
    found = found[~np.isnan(found["score"])]
    found = found[np.lexsort((found["offset"], -scoring.judged(found["score"]), found["template"]))]
    return np.asarray(found[np.unique(found["template"], return_index=True)[1]])


def _verdicts(
    values: Any, before: Any, after: Any, near_start: Any, near_end: Any, unbeaten: Any = True
) -> tuple[Any, Any]:
    leads = values > before
    peaks = leads & (values >= after) & unbeaten
    return peaks, peaks | (leads & near_start) | ((values > after) & near_end)


def _largest(values: NDArray[Any], starts: NDArray[Any], stops: NDArray[Any]) -> NDArray[Any]:
    """The largest of each ``values[start:stop]``, from two runs of a power of two that cover it."""
    result, counts, width = np.full(len(values), -np.inf), stops - starts, 1
    while width <= counts.max():
        at = np.flatnonzero((counts >= width) & (counts < 2 * width))
        result[at] = np.maximum(values[starts[at]], values[stops[at] - width])
        values, width = np.maximum(values[:-width], values[width:]), 2 * width
    return result
