"""How long a desk will stay idle: pure functions of its past idle spans.

The model is the rate at which idle spans end, for each hour of the week and each age of a span.
Times are on the local clock, in seconds since 1970.
"""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugrid.scheduler_plugins.history.totals import StateSpan

HOUR_S = 3600.0
DAY_S = 24 * HOUR_S
WEEK_S = 7 * DAY_S
MONDAY_S = 4 * DAY_S  # 1970 began on a Thursday
_WEEK_HOURS = 168
_AGES_S = np.array(
    [0, 20, 60, 300, 900, 2700, 3 * HOUR_S, 8 * HOUR_S, DAY_S]
)  # where classes begin
_LEAST_ENDED = 3  # spans, or a day of idle time, before there is a model
_PRIOR = 0.5  # each group counts this many returns more than it saw, and than it expected
_NEAR_S = 900.0  # the present risk is that of so long from now


class IdleSpan(NamedTuple):
    """An unbroken time in which a desk could be lent."""

    start: float
    end: float
    has_ended: bool = True  # False if only the record ends there


def idle_spans(states: Iterable[StateSpan]) -> list[IdleSpan]:
    """Join one device's states, which are in order. Its last may go on."""
    spans: list[IdleSpan] = []
    is_open = False
    for state in states:
        if is_open := state.state != "busy":
            continues = spans and spans[-1].end == state.start
            spans.append(IdleSpan(spans.pop().start if continues else state.start, state.end))
    if is_open:
        spans[-1] = spans[-1]._replace(has_ended=False)
    return spans


@dataclass(frozen=True)
class Outlook:
    """One desk's chances from some moment on, as tables over the seconds from then."""

    _seconds: list[float]
    _rates: list[float]  # of the owner's return, from each of those times to the next
    _chances: list[float]  # that the desk is still idle
    _idle_s: list[float]  # the idle time to be expected up to there

    def chance(self, length_s: float) -> float:
        """That the desk stays idle for `length_s`."""
        return self._at(length_s)[0]

    def waste_s(self, length_s: float, after_s: float = 0.0) -> float:
        """The time lost to evictions for each task of this length that finishes here.

        The tasks start `after_s` from now, if the desk is still idle then.
        """
        chance, idle_s = self._at(after_s + length_s)
        if chance < 1e-9:
            return math.inf
        return (idle_s - (self._at(after_s)[1] if after_s else 0.0)) / chance - length_s

    @property
    def median_s(self) -> float:
        """The desk is as likely as not to stay idle for so long. A week at most."""
        step = bisect.bisect_left(self._chances, -0.5, key=lambda chance: -chance) - 1
        if step == len(self._rates):
            return self._seconds[-1]
        return self._seconds[step] + math.log(2 * self._chances[step]) / self._rates[step]

    @property
    def mean_s(self) -> float:
        """The mean time to the owner's return, were the risk to stay as it is at present."""
        chance, idle_s = self._at(_NEAR_S)
        return idle_s / max(1 - chance, 1e-9)

    def _at(self, seconds: float) -> tuple[float, float]:
        step = bisect.bisect_right(self._seconds, seconds) - 1
        if step == len(self._rates):
            return 0.0, self._idle_s[-1]
        rate, before = self._rates[step], self._chances[step]
        ends = -math.expm1(-rate * (seconds - self._seconds[step]))
        return before * (1 - ends), self._idle_s[step] + before * ends / rate


@dataclass(frozen=True)
class IdleModel:
    """One desk's habits."""

    _rates: NDArray[np.float64]  # returns a second, by cell

    def outlook(self, clock: float, idle_for_s: float, closes_in_s: float | None = None) -> Outlook:
        """`closes_in_s` is the time until the owner's opening hours end."""
        ahead_s = WEEK_S if closes_in_s is None else min(max(closes_in_s, 1e-3), WEEK_S)
        age_s = min(max(idle_for_s, 0.0), WEEK_S)
        seconds, cells = _steps(clock, age_s, ahead_s)
        rates = self._rates[cells]
        chances = np.exp(-np.append(0, np.cumsum(rates * np.diff(seconds))))
        idle_s = np.append(0, np.cumsum(-np.diff(chances) / rates))
        return Outlook(seconds.tolist(), rates.tolist(), chances.tolist(), idle_s.tolist())


def fit(spans: Sequence[IdleSpan]) -> IdleModel | None:
    """None if the spans are too few to tell anything.

    A cell's rate is a product of factors, one for each group that the cell is in. A group that
    has seen little keeps a factor near 1, and so follows the broader groups.
    """
    idle_s, returns = np.zeros((2, len(_AGES_S) * _WEEK_HOURS))
    for span in spans:
        if span.end > span.start:
            seconds, cells = _steps(span.start, 0.0, span.end - span.start)
            np.add.at(idle_s, cells, np.diff(seconds))
            returns[cells[-1]] += span.has_ended
    if returns.sum() < _LEAST_ENDED and idle_s.sum() < DAY_S:
        return None
    rates = np.full(len(idle_s), (returns.sum() + _PRIOR) / idle_s.sum())
    for groups, prior in _GROUPINGS:
        seen, expected = np.bincount(groups, returns), np.bincount(groups, rates * idle_s)
        rates *= ((seen + prior) / (expected + prior))[groups]
    return IdleModel(rates)


def _steps(
    clock: float, age_s: float, length_s: float
) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Cut a time into steps that each lie in one cell: their edges, from 0, and their cells."""
    into_week_s = (clock - MONDAY_S) % WEEK_S
    edges = np.append(np.arange(-into_week_s % HOUR_S, length_s, HOUR_S), _AGES_S - age_s)
    edges = np.unique(np.append(edges.clip(0, length_s), length_s))
    middles = (edges[:-1] + edges[1:]) / 2
    ages = np.searchsorted(_AGES_S, age_s + middles, "right") - 1
    hours = ((into_week_s + middles) // HOUR_S).astype(np.intp) % _WEEK_HOURS
    return edges, ages * _WEEK_HOURS + hours


def _groupings() -> list[tuple[NDArray[np.intp], float]]:
    """Ways to group the cells, from broad to narrow, and the prior of each."""
    age, hour_of_week = np.divmod(np.arange(len(_AGES_S) * _WEEK_HOURS), _WEEK_HOURS)
    day, hour = np.divmod(hour_of_week, 24)
    hour_of_kind = hour + 24 * (day >= 5)  # weekdays are one kind of day, and weekends another
    broad = [age, day // 5, hour // 6, hour_of_kind // 3]
    narrow = [hour_of_kind, day, hour_of_kind + 48 * (age // 3), hour_of_week // 3]
    return [(each, _PRIOR) for each in 2 * broad] + [(each, 2 * _PRIOR) for each in narrow]


_GROUPINGS = _groupings()
