"""Gives a worker its engine, and runs our tasks on it."""

import importlib
import os
import threading
from collections.abc import Callable

from gpugrid.pipeline.cuda import best_backend, load_cupy
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.protocol.messages import KEY
from gpugrid.runtime.context import Call, Context, Outcome
from gpugrid.runtime.perform import perform

# Two, so that one task's reading overlaps the other's last copies.
TASK_THREADS = 2

# Workers in one process share an engine, so that its pinned memory stays bounded.
_lock = threading.Lock()
_engines: dict[EngineOptions, tuple[Engine, set["Runtime"]]] = {}


class Runtime:
    """One worker's hold on an engine."""

    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        # Told why the CUDA context broke. Where something will replace this process, it ends it.
        self.on_fault: Callable[[str], None] = lambda fault: None
        self._closed = False

    def engine(self) -> Engine:
        """The engine. The first call makes it, and with it the CUDA context."""
        with _lock:
            if self._closed:
                raise RuntimeError("the worker is closed")
            if self.options not in _engines:
                _engines[self.options] = Engine(self.options), set()
            engine, users = _engines[self.options]
            users.add(self)
            return engine

    def perform(self, call: Call, worker: str, cancelled: Callable[[], bool]) -> Outcome:
        return perform(call, Context(self.engine(), cancelled), worker, self.on_fault)

    def warm(self) -> None:
        """Do the slow imports, which hold no VRAM, before the first task."""
        if self.options.backend == "cuda":
            load_cupy()
        importlib.import_module(f"gpugrid.operations.fft.{self.options.backend}")

    def close(self) -> None:
        with _lock:
            self._closed = True
            engine, users = _engines.get(self.options, (None, set()))
            users.discard(self)
            if engine is None or users:
                return
            del _engines[self.options]
        engine.close()


def run_task(call: Call) -> Outcome:
    """The function of each of our Dask tasks."""
    from distributed import get_worker  # late: the embedded grid does without Dask
    from distributed.utils import thread_state

    worker = get_worker()
    with _lock:
        if KEY not in worker.extensions:  # a stock Dask worker, reached through Grid(dask_client)
            worker.extensions[KEY] = Runtime(EngineOptions(best_backend()))
            if worker.nanny:
                worker.extensions[KEY].on_fault = lambda fault: os._exit(1)
        runtime: Runtime = worker.extensions[KEY]
    state = worker.state.tasks.get(thread_state.key)
    return runtime.perform(
        call, str(worker.name), lambda: state is not None and state.state == "cancelled"
    )
