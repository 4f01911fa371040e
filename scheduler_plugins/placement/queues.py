"""Waiting tasks, in lines by their needs, and whose turn it is."""

import heapq
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Hashable

from sortedcontainers import SortedKeyList

from gpugrid.scheduler_plugins.placement.matching import Needs
from gpugrid.scheduler_plugins.placement.model import ReadyTask

_PRIORITY = operator.attrgetter("priority")


class Queues:
    """The waiting tasks, shared out fairly between users and between their jobs."""

    def __init__(self) -> None:
        self.lines: dict[Needs, SortedKeyList] = {}
        # Both by user and by job.
        self._running: Counter[Hashable] = Counter()
        self._served: dict[Hashable, int] = {}
        self._turns = itertools.count(1)

    def add(self, task: ReadyTask) -> None:
        if (line := self.lines.get(task.needs)) is None:
            line = self.lines[task.needs] = SortedKeyList(key=_PRIORITY)
        line.add(task)
        task.waiting = True

    def remove(self, task: ReadyTask) -> None:
        line = self.lines[task.needs]
        line.remove(task)
        task.waiting = False
        if not line:
            del self.lines[task.needs]

    def started(self, needs: Needs) -> None:
        turn = next(self._turns)
        for party in _parties(needs):
            self._running[party] += 1
            self._served[party] = turn

    def ended(self, needs: Needs) -> None:
        for party in _parties(needs):
            self._running[party] -= 1

    def serve(self, place: Callable[[Needs], bool]) -> None:
        """Call `place` with the line whose turn it is, until it has declined every line."""
        heap = [(self._turn(needs), i, needs) for i, needs in enumerate(self.lines)]
        heapq.heapify(heap)
        while heap:
            turn, i, needs = heapq.heappop(heap)
            overtaken = bool(heap) and turn != self._turn(needs)
            if (overtaken or place(needs)) and needs in self.lines:
                heapq.heappush(heap, (self._turn(needs) if heap else turn, i, needs))

    def forget(self) -> None:
        self._running = +self._running
        active = {party for needs in self.lines for party in _parties(needs)} | set(self._running)
        self._served = {party: turn for party, turn in self._served.items() if party in active}

    def active(self, job: str) -> bool:
        return self._running[job] > 0 or any(needs.job == job for needs in self.lines)

    def _turn(self, needs: Needs) -> tuple[object, ...]:
        """Dask's priority, then the user with the fewest tasks running, then likewise the job."""
        priority = self.lines[needs][0].priority
        user, job = _parties(needs)
        running, served = self._running, self._served
        shares = running[user], served.get(user, 0), running[job], served.get(job, 0)
        return not needs.suspect, priority[0], shares, priority


def _parties(needs: Needs) -> tuple[Hashable, Hashable]:
    # A script that names no user counts as a user of its own.
    return ("user", needs.user or needs.job), needs.job
