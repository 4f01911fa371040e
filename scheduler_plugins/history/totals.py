"""What the pool has done: running totals for the metrics, and fresh entries for the history."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from gpugrid.protocol.messages import State

ANONYMOUS = "(anonymous)"


@dataclass(slots=True)
class WorkDone:
    """What one device did for one user."""

    tasks: int = 0
    bytes: float = 0.0
    seconds: float = 0.0  # of the device, wasted ones included
    wasted_s: float = 0.0
    lost: int = 0  # runs and results that went with a worker


class StateSpan(NamedTuple):
    """A time in which a device stayed in one state."""

    device: str
    state: State
    start: float
    end: float


class EvictionRecord(NamedTuple):
    """One return of a device's owner."""

    device: str
    at: float
    latency_s: float | None


@dataclass
class HistoryEntries:
    """What has yet to be written to the history."""

    spans: list[StateSpan] = field(default_factory=list)  # open ones come again, with a later end
    work: dict[tuple[str, str], WorkDone] = field(default_factory=lambda: defaultdict(WorkDone))
    evictions: list[EvictionRecord] = field(default_factory=list)


class Totals:
    """Counts work, states and evictions as they happen. Times are the wall clock's."""

    def __init__(self) -> None:
        self.work: dict[tuple[str, str], WorkDone] = defaultdict(WorkDone)  # by device and user
        self.exits: Counter[tuple[str, str]] = Counter()  # by device and cause
        self.latencies_s: dict[str, float] = {}  # of each device's latest eviction
        self._open: dict[str, StateSpan] = {}
        self._fresh = HistoryEntries()

    def state(self, device: str, state: State, at: float) -> None:
        span = self._open.pop(device, None)
        if span:
            span = span._replace(end=max(at, span.end))
            if span.state != state:
                self._fresh.spans.append(span)
        if state != "offline":
            self._open[device] = (
                span if span and span.state == state else StateSpan(device, state, at, at)
            )

    def ran(self, device: str, user: str | None, seconds: float, work_bytes: float) -> None:
        for work in self._accounts(device, user):
            work.tasks += 1
            work.bytes += work_bytes
            work.seconds += seconds

    def wasted(self, device: str, user: str | None, seconds: float, uncounted_s: float) -> None:
        """Count lost work. `uncounted_s` is the device's time that `ran` has not been given."""
        for work in self._accounts(device, user):
            work.lost += 1
            work.wasted_s += seconds
            work.seconds += uncounted_s

    def exited(self, device: str, cause: str, latency_s: float | None, at: float) -> None:
        self.exits[device, cause] += 1
        if cause == "evicted":
            self._fresh.evictions.append(EvictionRecord(device, at, latency_s))
            if latency_s is not None:
                self.latencies_s[device] = latency_s

    def drain(self) -> HistoryEntries:
        entries, self._fresh = self._fresh, HistoryEntries()
        entries.spans += self._open.values()
        return entries

    def _accounts(self, device: str, user: str | None) -> tuple[WorkDone, WorkDone]:
        key = device, user or ANONYMOUS
        return self.work[key], self._fresh.work[key]
