"""How many inputs one task covers: enough to hide its cost, and few enough to share them out."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpugrid.operations.map.task import Answer
from gpugrid.units import GIB, MIB

_TASK_S = 0.25
_MOST_INPUTS = 256
MOST_FILES = 128  # a worker holds a task's files open
_TASKS_PER_WORKER = 4
_SENT_BYTES = 32 * MIB  # of a task and its results, over the network


class Sizes:
    def __init__(
        self, devices: Sequence[Mapping[str, Any]], is_embedded: bool, total: int | None
    ) -> None:
        self.workers = max(len(devices), 1)
        if is_embedded:
            vram_bytes = max((device["vram_bytes"] for device in devices), default=0)
            self.read_bytes = min(max(vram_bytes // 16, 512 * MIB), 4 * GIB)
            self.sent_bytes = self.result_bytes = self.read_bytes
        else:
            self.read_bytes, self.sent_bytes = GIB, _SENT_BYTES
            self.result_bytes = 4 * _SENT_BYTES  # where the worker stops, if we guessed wrong
        self._is_stream = total is None
        self._share = _MOST_INPUTS
        if total and self.workers > 1:
            self._share = -(-total // (_TASKS_PER_WORKER * self.workers))
        self._by_time = 64 if self.workers == 1 else 8
        self._done = 0
        self._input_s = self.each_result_bytes = 0.0

    @property
    def inputs(self) -> int:
        # A caller who takes a few results from an endless iterator should not have paid for many.
        ramp = 4 + self._done // 8 if self._is_stream else _MOST_INPUTS
        by_results = int(self.sent_bytes / (self.each_result_bytes + 1))
        return max(1, min(self._by_time, self._share, ramp, by_results, _MOST_INPUTS))

    def learn(self, answer: Answer, result_bytes: int) -> None:
        if count := len(answer.results):
            weight = 0.5 if self._done else 1.0
            self._done += count
            self._input_s += weight * (answer.busy_s / count - self._input_s)
            self.each_result_bytes += weight * (result_bytes / count - self.each_result_bytes)
            self._by_time = max(answer.width, int(_TASK_S / max(self._input_s, 1e-6)))
