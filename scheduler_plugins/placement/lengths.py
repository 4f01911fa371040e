"""How long a task that may take hours is likely to run, and whether an eviction would undo it."""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass

from gpugrid.scheduler_plugins.placement.model import LentWorker, ReadyTask

_RECENT_TASKS = 8
_LONGEST_S = 30 * 86400.0


@dataclass(slots=True)
class _Seen:
    """The runs of one sort of task. Costs are seconds times the worker's score."""

    job: str
    finished: int = 0
    mean_cost: float = 0.0
    longest_lost_cost: float = 0.0
    saves: bool = False


class Lengths:
    """Remembers each sort of task for as long as its job lasts, however rarely one finishes."""

    def __init__(self) -> None:
        self._sorts: dict[Hashable, _Seen] = {}

    def cost(self, task: ReadyTask, usual_score: float) -> float:
        """Its seconds on a worker of score 1, or 0 if nothing tells.

        The time that its submitter expects is taken to be on a worker of `usual_score`.
        """
        seen = self._sorts.get(task.sort)
        if seen and seen.finished:
            cost = seen.mean_cost
        elif task.expect_s:
            cost = min(task.expect_s, _LONGEST_S) * usual_score
        else:
            cost = 2 * seen.longest_lost_cost if seen else 0.0
        # A task that has outrun the estimate was probably cut off about half way.
        return cost if task.longest_lost_cost <= cost else 2 * task.longest_lost_cost

    def saves(self, task: ReadyTask) -> bool:
        """Whether tasks of its sort have been seen to save checkpoints."""
        return (seen := self._sorts.get(task.sort)) is not None and seen.saves

    def note_finish(self, task: ReadyTask, worker: LentWorker, seconds: float) -> None:
        seen = self._seen(task)
        seen.finished += 1
        cost = seconds * worker.score(task.needs)
        seen.mean_cost += (cost - seen.mean_cost) / min(seen.finished, _RECENT_TASKS)

    def note_eviction(self, task: ReadyTask, worker: LentWorker, ran_s: float) -> None:
        seen, cost = self._seen(task), ran_s * worker.score(task.needs)
        task.longest_lost_cost = max(task.longest_lost_cost, cost)
        seen.longest_lost_cost = max(seen.longest_lost_cost, cost)

    def keep_only(self, jobs: Collection[str]) -> None:
        self._sorts = {sort: seen for sort, seen in self._sorts.items() if seen.job in jobs}

    def _seen(self, task: ReadyTask) -> _Seen:
        if not (seen := self._sorts.get(task.sort)):
            seen = self._sorts[task.sort] = _Seen(task.needs.job)
        seen.saves |= task.saved_at > -math.inf
        return seen
