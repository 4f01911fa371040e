"""Gives a Dask worker its engine, and runs our tasks on it."""

import importlib
import threading
import time
from collections.abc import Callable
from typing import Any

from distributed import Worker, get_worker
from distributed.worker import thread_state

from gpugrid.messages import KEY
from gpugrid.ops.context import Context, Outcome
from gpugrid.pipeline.cuda import load_cupy
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.readers.files import NotVisible

# Workers in one process share an engine, so that its pinned memory stays bounded.
_lock = threading.Lock()
_engines: dict[EngineOptions, tuple[Engine, set["Runtime"]]] = {}


class Runtime:
    def __init__(self, options: EngineOptions) -> None:
        self.options = options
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

    def warm(self) -> None:
        """Do the slow imports, which hold no VRAM, before the first task."""
        if self.options.backend == "cuda":
            load_cupy()
        importlib.import_module(f"gpugrid.ops.fft.{self.options.backend}")

    def close(self) -> None:
        with _lock:
            self._closed = True
            engine, users = _engines.get(self.options, (None, set()))
            users.discard(self)
            if engine is None or users:
                return
            del _engines[self.options]
        engine.close()


def attach(worker: Worker, options: EngineOptions) -> Runtime:
    runtime = worker.extensions[KEY] = Runtime(options)
    return runtime


def run_task(call: Callable[[Context], Any]) -> Outcome:
    """The function of each of our Dask tasks."""
    worker, key = get_worker(), thread_state.key
    runtime: Runtime = worker.extensions[KEY]
    state = worker.state.tasks.get(key)
    context = Context(runtime.engine(), lambda: state is not None and state.state == "cancelled")
    start = time.perf_counter()
    try:
        value, not_visible = call(context), False
    except NotVisible:
        value, not_visible = None, True
    seconds = time.perf_counter() - start
    return Outcome(value, str(worker.name), runtime.options.backend, seconds, not_visible)
