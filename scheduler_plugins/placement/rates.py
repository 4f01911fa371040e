"""How long a task will take on a worker: its calibration, corrected by what was seen in use."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from gpugrid.scheduler_plugins.placement.model import LentWorker, ReadyTask

MEMORY_S = 600.0
_DECAY = 0.75


@dataclass(slots=True)
class _Pace:
    """Decaying sums over one worker's tasks of one job."""

    seconds: float = 0.0
    work: float = 0.0
    samples: int = 0
    expires_at: float = 0.0


@dataclass(slots=True)
class _Sort:
    cost: float  # seconds for a unit of work, times the score of the worker that took them
    reference: str  # the worker that did best against its score
    seen_at: float = 0.0
    paces: dict[str, _Pace] = field(default_factory=dict)


class Rates:
    """Estimates of how long tasks take, learnt from those that have finished."""

    def __init__(self) -> None:
        self._sorts: dict[Hashable, _Sort] = {}
        # (kind, worker's name) -> its speed over its score, and when that was seen.
        self._corrections: dict[tuple[str | None, str], tuple[float, float]] = {}

    def speed(self, task: ReadyTask, worker: LentWorker) -> float:
        kind, speed = task.needs.kind, worker.score(task.needs)
        return speed * self._correction(kind, worker.device.name) if task.work else speed

    def seconds(self, task: ReadyTask, worker: LentWorker, now: float) -> float | None:
        """None until a task of this sort has finished somewhere."""
        if not (sort := self._sorts.get(task.sort)):
            return None
        if not task.work:
            return sort.cost / worker.score(task.needs)
        pace = sort.paces.get(worker.device.name)
        if pace and (now < pace.expires_at or worker.held):
            return task.work * pace.seconds / pace.work
        cost = sort.cost * self._correction(task.needs.kind, sort.reference)
        return task.work * cost / (worker.score(task.needs) if pace else self.speed(task, worker))

    def observe(self, task: ReadyTask, worker: LentWorker, seconds: float, now: float) -> None:
        seconds = max(seconds, 1e-5)
        name, score = worker.device.name, worker.score(task.needs)
        if not (sort := self._sorts.get(task.sort)):
            sort = self._sorts[task.sort] = _Sort(seconds * score, name)
        sort.seen_at = now
        if not task.work:
            # Tasks of no stated size differ too much to tell us anything about a worker.
            sort.cost = _DECAY * sort.cost + (1 - _DECAY) * seconds * score
            return
        pace = sort.paces.setdefault(name, _Pace())
        kept = _DECAY if now - seconds < pace.expires_at else 0.0
        pace.seconds = kept * pace.seconds + seconds
        pace.work = kept * pace.work + task.work
        # A worker that was slow once, making its CUDA context, is soon tried again.
        pace.samples = min(pace.samples + 1, 10)
        pace.expires_at = now + min(max(seconds, 0.5) * 2**pace.samples, MEMORY_S + seconds)
        cost = score * pace.seconds / pace.work
        if name == sort.reference or cost < sort.cost:
            if name != sort.reference:
                self._corrections[task.needs.kind, sort.reference] = cost / sort.cost, now
            sort.cost, sort.reference = cost, name
        if len(sort.paces) > 1:
            self._corrections[task.needs.kind, name] = sort.cost / cost, now

    def forget(self, now: float) -> None:
        since = now - MEMORY_S
        self._sorts = {key: sort for key, sort in self._sorts.items() if sort.seen_at > since}
        self._corrections = {key: c for key, c in self._corrections.items() if c[1] > since}

    def _correction(self, kind: str | None, name: str) -> float:
        return self._corrections.get((kind, name), (1.0,))[0]
