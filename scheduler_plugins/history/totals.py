"""What the pool has done: running totals for the metrics, and fresh entries for the history."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from gpugrid.protocol.messages import State

ANONYMOUS = "(anonymous)"


@dataclass(slots=True)
class Work:
    tasks: int = 0
    bytes: float = 0.0
    seconds: float = 0.0  # of the device, wasted ones included
    wasted_s: float = 0.0
    lost: int = 0  # runs and results that went with a worker


class Span(NamedTuple):
    device: str
    state: State
    start: float
    end: float


class Eviction(NamedTuple):
    device: str
    at: float
    latency_s: float | None


@dataclass
class Entries:
    spans: list[Span] = field(default_factory=list)  # open ones come again, with a later end
    work: dict[tuple[str, str], Work] = field(default_factory=lambda: defaultdict(Work))
    evictions: list[Eviction] = field(default_factory=list)


class Ledger:
    """Times are the wall clock's."""

    def __init__(self) -> None:
        self.work: dict[tuple[str, str], Work] = defaultdict(Work)  # by device and user
        self.exits: Counter[tuple[str, str]] = Counter()  # by device and cause
        self.latencies_s: dict[str, float] = {}  # of each device's latest eviction
        self._open: dict[str, Span] = {}
        self._fresh = Entries()

    def state(self, device: str, state: State, at: float) -> None:
        span = self._open.pop(device, None)
        if span:
            span = span._replace(end=max(at, span.end))
            if span.state != state:
                self._fresh.spans.append(span)
        if state != "offline":
            self._open[device] = (
                span if span and span.state == state else Span(device, state, at, at)
            )

    def ran(self, device: str, user: str | None, seconds: float, work_bytes: float) -> None:
        for work in self._accounts(device, user):
            work.tasks += 1
            work.bytes += work_bytes
            work.seconds += seconds

    def wasted(self, device: str, user: str | None, seconds: float, counted: bool) -> None:
        """`counted`: `ran` has had these seconds already."""
        for work in self._accounts(device, user):
            work.lost += 1
            work.wasted_s += seconds
            work.seconds += 0.0 if counted else seconds

    def exited(self, device: str, cause: str, latency_s: float | None, at: float) -> None:
        self.exits[device, cause] += 1
        if cause == "evicted":
            self._fresh.evictions.append(Eviction(device, at, latency_s))
            if latency_s is not None:
                self.latencies_s[device] = latency_s

    def drain(self) -> Entries:
        entries, self._fresh = self._fresh, Entries()
        entries.spans += self._open.values()
        return entries

    def _accounts(self, device: str, user: str | None) -> tuple[Work, Work]:
        key = device, user or ANONYMOUS
        return self.work[key], self._fresh.work[key]
