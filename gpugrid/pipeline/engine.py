"""The engine: a ring of lanes that take chunks through read, upload, kernel and download.

Each lane is a thread with its own stream and pinned buffer, and takes one chunk the whole
way. The stages overlap because the lanes are at different points. A lane copies a small chunk
itself, and hands a large one to the copiers, which all lanes share.
"""

import contextlib
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from gpugrid.data.buffers import Bytes
from gpugrid.data.recent import Recent
from gpugrid.pipeline.copiers import Copiers
from gpugrid.pipeline.cpu import CpuDevice
from gpugrid.pipeline.cuda import CudaDevice
from gpugrid.pipeline.device import Device
from gpugrid.pipeline.lane import Lane
from gpugrid.pipeline.queued import QueuedLane, run_in_turn
from gpugrid.protocol.messages import Backend
from gpugrid.units import GIB, MIB

T = TypeVar("T")
R = TypeVar("R")

# With the copiers' buffers, 192 MiB of pinned memory at most. An eviction can release 256 in time.
STAGING_BYTES = 8 * MIB
MAX_LANES = 16
# Chunks of one run in flight beside the copiers: one in each stage, and one more.
GPU_WIDTH = 4

_MOST_QUEUED_BYTES = 8 * MIB
_LEAST_QUEUED = 64  # chunks, for their recording to pay
_LEAST_QUEUED_MEMORY_BYTES = 2 * GIB  # recordings keep their arrays and plans
_IDLE_POOL_BYTES = 8 * GIB  # what the lanes of two tasks use; allocating it anew stalls them
_CLOSING_S = 2.0
_KEPT = 3  # each may be large: a window of 2^24 points, or a table of patterns


@dataclass(frozen=True)
class EngineOptions:
    """The back end that an engine uses, and its limits."""

    backend: Backend = "cpu"
    threads: int | None = None  # by default, one for each core
    vram_bytes: int | None = None


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Engine:
    """A device with its lanes and copiers, which runs steps on the lanes."""

    def __init__(self, options: EngineOptions, device: Device | None = None) -> None:
        self.device: Device = device or (
            CudaDevice(options.vram_bytes) if options.backend == "cuda" else CpuDevice()
        )
        self.xp = self.device.xp
        threads = min(options.threads or usable_cores(), MAX_LANES)
        # A GPU's lanes mostly wait, so it has enough for two runs however few the cores.
        self.lanes = threads if self.device.is_host else max(threads, 2 * GPU_WIDTH)
        self.copiers = Copiers(self.device, threads)
        self._lock = threading.Lock()
        self._queue: deque[tuple[Callable[[Lane], Any], Future[Any]]] = deque()
        self._resting: list[threading.Lock] = []  # a stack, so that light use keeps few lanes warm
        self._threads: list[threading.Thread] = []
        self._run_numbers = itertools.count(1)
        self._closed = False
        self._keeping = threading.Lock()
        self._extensions: dict[object, Any] = {}
        self._kept = Recent[Any](_KEPT)

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """The cached value for `key`, shared by all lanes: a job's kernels, for instance."""
        with self._keeping:
            value: T = self._kept.use(key, make)
            return value

    def extension(self, kind: Callable[["Engine"], T]) -> T:
        """The one instance of `kind` that belongs to this engine, made at first use."""
        with self._lock:
            if kind not in self._extensions:
                self._extensions[kind] = kind(self)
            found: T = self._extensions[kind]
            return found

    def submit(self, step: Callable[[Lane], R]) -> Future[R]:
        """Run `step` on the next free lane. Its stream has drained when the future is done."""
        future: Future[R] = Future()
        with self._lock:
            if self._closed:
                raise CancelledError
            self._queue.append((step, future))
            if self._resting:
                self._resting.pop().release()
            elif len(self._threads) < self.lanes:
                lane = Lane(self.device, len(self._threads), STAGING_BYTES, self.copiers)
                thread = threading.Thread(
                    target=self._serve, args=(lane,), name=f"gpugrid-lane-{lane.index}", daemon=True
                )
                self._threads.append(thread)
                thread.start()
        return future

    def run(
        self,
        step: Callable[[Lane, T], R],
        items: Sequence[T],
        *,
        item_bytes: int = 0,
        cancelled: Callable[[], bool] = bool,
        queued: bool = False,
    ) -> list[R]:
        """`step(lane, item)` for every item, on several lanes at once. Results are in order.

        `item_bytes` is the device memory that one step needs, and limits how many run together.
        On an error or once `cancelled()`, no further step starts, and none runs after the return.
        With `queued`, which `should_queue` decides, each step returns what `lane.then` does.
        """
        if queued:
            return self.submit(partial(self._in_turn, step, items, cancelled)).result()
        results: list[Any] = [None] * len(items)
        waiting = deque(range(len(items)))
        # Half, because a worker runs two tasks at a time.
        fit = max(1, self.device.memory_bytes // 2 // max(item_bytes, 1))
        width = GPU_WIDTH if self.copiers.may_help else self.lanes
        # An earlier run copies first. Two that shared the link would end together, leaving it idle.
        run_number = next(self._run_numbers)

        def drain(lane: Lane) -> None:
            lane.run_number = run_number
            for index in _popped(waiting):
                try:
                    if self._closed or cancelled():
                        raise CancelledError
                    results[index] = step(lane, items[index])
                except BaseException:
                    waiting.clear()
                    raise

        futures = [self.submit(drain) for _ in range(min(width, fit, len(items)))]
        try:
            wait(futures)
        finally:
            waiting.clear()
        self.trim()
        for future in futures:
            future.result()
        return results

    def should_queue(self, chunk_bytes: int, chunks: int, *views: Bytes | None) -> bool:
        """Whether to run chunks on queued lanes. `views` are of all their input and output."""
        if self.device.is_host or chunk_bytes > _MOST_QUEUED_BYTES or chunks < _LEAST_QUEUED:
            return False
        if not views or self.device.memory_bytes < _LEAST_QUEUED_MEMORY_BYTES:
            return False
        return all(view is not None and self.device.is_pinned(view) for view in views)

    def _in_turn(
        self,
        step: Callable[[Lane, T], R],
        items: Sequence[T],
        cancelled: Callable[[], bool],
        host: Lane,
    ) -> list[R]:
        def new_lanes() -> list[QueuedLane]:
            return [QueuedLane(self.device, host.index, 0, self.copiers) for _ in range(GPU_WIDTH)]

        lanes = host.kept("queued lanes", new_lanes)
        return run_in_turn(lanes, step, items, lambda: self._closed or cancelled())

    def _serve(self, lane: Lane) -> None:
        wake = threading.Lock()
        wake.acquire()
        while True:
            with self._lock:
                work = self._queue.popleft() if self._queue else None
                if work is None:
                    if self._closed:
                        return
                    self._resting.append(wake)
            if work is None:
                wake.acquire()
            else:
                _perform(lane, *work)

    def trim(self) -> None:
        """Free the device's unused memory, if there is more than the next task is likely to use."""
        self.device.trim(min(_IDLE_POOL_BYTES, self.device.memory_bytes // 2))

    def make_room(self) -> None:
        """For another process: free what is kept on the device, unless a step is running."""
        if self.device.is_host or len(self._resting) < len(self._threads):
            return
        with self._keeping:
            self._kept.clear()
        self.device.trim(0)

    def close(self) -> None:
        """Stop at the next chunk, and release the threads and their memory."""
        with self._lock:
            self._closed = True
            while self._resting:
                self._resting.pop().release()
        deadline = time.monotonic() + _CLOSING_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        if any(thread.is_alive() for thread in self._threads):
            return  # a user's function may never end; what it uses goes with the process
        self.copiers.close()
        self._kept.clear()
        self._extensions.clear()
        self.device.trim(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _popped(waiting: deque[int]) -> Iterator[int]:
    with contextlib.suppress(IndexError):
        while True:
            yield waiting.popleft()


def _perform(lane: Lane, step: Callable[[Lane], R], future: Future[R]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        try:
            lane.run_number = 0
            lane.stream.use()
            result = step(lane)
        finally:
            lane.wait()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
