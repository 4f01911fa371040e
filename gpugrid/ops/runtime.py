"""Gives a Dask worker its engine, and runs our tasks on it."""

import importlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from distributed import Worker, get_worker
from distributed.utils import thread_state

from gpugrid.errors import GridError, JobError
from gpugrid.messages import KEY
from gpugrid.ops.context import Context, Outcome
from gpugrid.pipeline.cuda import best_backend, load_cupy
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
    worker = get_worker()
    with _lock:  # a stock Dask worker, reached through Grid(dask_client), has none yet
        runtime = worker.extensions.get(KEY) or attach(worker, EngineOptions(best_backend()))
    state = worker.state.tasks.get(thread_state.key)
    context = Context(runtime.engine(), lambda: state is not None and state.state == "cancelled")
    value = error = None
    start = time.perf_counter()
    try:
        value = call(context)
    except (GridError, NotVisible) as failure:
        error = failure.with_traceback(None)
    except MemoryError as failure:
        error = JobError(
            f"{worker.name} ran out of memory ({failure}); pass a smaller --chunk,"
            " or --require a GPU with more vram"
        )
    except CancelledError:
        error = JobError("the job was cancelled")
    seconds, backend = time.perf_counter() - start, runtime.options.backend
    return Outcome(value, error, str(worker.name), backend, seconds, *context.shares())
