"""How many inputs one task covers: enough to hide its cost, and few enough to share them out."""

from gpugrid.client.executors.base import TaskLimits
from gpugrid.operations.map.array_tree import ArrayTree
from gpugrid.operations.map.task import Answer

_TASK_S = 0.25
_MOST_INPUTS = 256
MOST_FILES = 128  # a worker holds a task's files open
_TASKS_PER_WORKER = 4


class BatchSizes:
    """Learns from each finished batch how many inputs the next should have."""

    limits: TaskLimits

    def __init__(self, total: int | None) -> None:
        self.workers = 0
        self._total = total
        self._done = self._by_time = 0
        self.input_s = self.each_result_bytes = 0.0

    @property
    def inputs(self) -> int:
        by_time = self._by_time or (64 if self.workers == 1 else 8)
        by_results = int(self.limits.batch_held_bytes / (self.each_result_bytes + 1))
        share = _MOST_INPUTS
        if self._total is None:  # a caller who takes a few results should not have paid for many
            share = 4 + self._done // 8
        elif self.workers > 1:
            share = -(-self._total // (_TASKS_PER_WORKER * self.workers))
        return max(1, min(by_time, share, by_results, _MOST_INPUTS))

    def learn(self, answer: Answer) -> None:
        if count := len(answer.results):
            result_bytes = sum(
                x.nbytes for x in answer.results.values() if isinstance(x, ArrayTree)
            )
            weight = 0.5 if self._done else 1.0
            self._done += count
            self.input_s += weight * (answer.busy_s / count - self.input_s)
            self.each_result_bytes += weight * (result_bytes / count - self.each_result_bytes)
            self._by_time = max(1, int(_TASK_S / max(self.input_s, 1e-6)))
