"""The embedded grid: this machine's device, used from the caller's process or from a child.

It has one worker and evicts no one, so it needs no scheduler and opens no port.
"""

import contextlib
import socket
import threading
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpugrid.client import log
from gpugrid.client.executors.base import Executor, PendingTask, Placement, TaskGroup, TaskLimits
from gpugrid.client.operation import Operation, Task
from gpugrid.errors import JobError
from gpugrid.expressions import check_require, unmet
from gpugrid.pipeline.cuda import fault, hush_destructors
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.runtime.child import Child
from gpugrid.runtime.child_main import LocalDevice, choose
from gpugrid.runtime.context import Call, Outcome, Send, ignore
from gpugrid.runtime.worker import TASK_THREADS, Runtime
from gpugrid.units import GIB, MIB

NAME = socket.gethostname()


def open_local(device: str, isolate: bool) -> Executor:
    """With `isolate`, or once this process has broken its CUDA context, a child runs the tasks."""
    if isolate or (device != "cpu" and fault()):
        return SubprocessExecutor(device)
    return EmbeddedExecutor(device)


class _LocalExecutor(Executor):
    def __init__(self, device: LocalDevice) -> None:
        if device.no_gpu:
            log.warning("found no GPU (%s); using the CPU", device.no_gpu)
        self.device, self.threads = device, ThreadPoolExecutor(TASK_THREADS, "gpugrid-task")
        batch = min(max(device.vram_bytes // 16, 512 * MIB), 4 * GIB)
        # Each task holds the GIL for a moment, in which a GPU gets through many MiB.
        input_bytes = GIB if device.backend == "cuda" else 64 * MIB
        self.limits = TaskLimits(4, input_bytes, 48 * MIB, batch, batch, batch)

    @abstractmethod
    def perform(
        self, call: Call, cancelled: Callable[[], bool], send: Send = ignore
    ) -> Outcome: ...

    def open(self, operation: Operation[Any], placement: Placement) -> TaskGroup:
        facts = {"name": NAME, "labels": (), "idle": 0.0, "vram": self.device.vram_bytes}
        if placement.require:
            condition = check_require(placement.require)
            if reasons := unmet(condition, vars(self.device) | facts):
                raise JobError(f"{NAME}: {'; '.join(reasons)}; relax --require, or use --scheduler")
        operation.summary.backends.setdefault(self.device.backend, 0)
        return _LocalGroup(self)

    def vram_bytes(self) -> dict[str, int]:
        return {NAME: self.device.vram_bytes}

    def release(self, value: object, clean_up: Call) -> None:
        with contextlib.suppress(RuntimeError):  # it has closed, which frees everything
            self.threads.submit(self.perform, clean_up, bool)

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)


class _LocalGroup(TaskGroup):
    def __init__(self, executor: _LocalExecutor) -> None:
        self._executor = executor

    def start(self, task: Task) -> PendingTask:
        pending, executor = PendingTask(task), self._executor
        try:
            pending.outcome = executor.threads.submit(
                executor.perform, task.call, lambda: pending.is_cancelled, task.on_message
            )
        except RuntimeError:
            raise JobError("the grid was closed during the job") from None
        return pending


class SubprocessExecutor(_LocalExecutor):
    """Runs tasks in a child process, so that the caller survives their crashes."""

    def __init__(self, device: str) -> None:
        self._child = Child(device)
        super().__init__(self._child.device)

    def perform(self, call: Call, cancelled: Callable[[], bool], send: Send = ignore) -> Outcome:
        return self._child.perform(call, NAME, cancelled)

    def close(self) -> None:
        super().close()
        self._child.close()


class EmbeddedExecutor(_LocalExecutor):
    """Runs tasks in the caller's process, where the pipeline reads its arrays as they lie."""

    shares_memory = True

    def __init__(self, device: str) -> None:
        super().__init__(choose(device, self._open_engine)[1])
        self._replacing = threading.Lock()
        self._replacement: Executor | None = None

    def _open_engine(self, options: EngineOptions) -> Engine:
        self._runtime = Runtime(options)
        self._runtime.on_fault = self._replace
        return self._runtime.engine()

    def perform(self, call: Call, cancelled: Callable[[], bool], send: Send = ignore) -> Outcome:
        return self._runtime.perform(call, NAME, cancelled, send)

    def current(self) -> Executor:
        return self._replacement or self

    def _replace(self, why: str) -> None:
        """A broken CUDA context cannot be repaired, so later tasks go to a child."""
        with self._replacing:
            if not self._replacement:
                hush_destructors()
                log.warning("a kernel broke this process's CUDA context (%s); using a child", why)
                device = "gpu" if self.device.backend == "cuda" else "cpu"
                self._replacement = SubprocessExecutor(device)

    def close(self) -> None:
        super().close()
        self._runtime.close()
        if self._replacement:
            self._replacement.close()
