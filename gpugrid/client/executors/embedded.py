"""A grid of one worker inside the caller's process.

Its parts talk through Dask's in-process transport. So there is no port for another user to
reach, and no copy between the caller's arrays and the pipeline. Where a crash must be survived,
the worker passes its tasks on to a child process.
"""

import asyncio
import contextlib
import logging
import secrets
import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from distributed import Client
from tornado.ioloop import IOLoop

from gpugrid.client.executors.remote import Session, log, streamline
from gpugrid.config import Settings
from gpugrid.pipeline.cuda import fault, hush_destructors
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.protocol.messages import DeviceReport, Heartbeat
from gpugrid.runtime.child import Child
from gpugrid.runtime.child_main import Greeting, choose
from gpugrid.runtime.context import Context, Outcome
from gpugrid.runtime.worker import Runtime
from gpugrid.scheduler_plugins.embedded import start_embedded as start_scheduler
from gpugrid.workers.worker.dask_worker import TASK_THREADS, start_worker

T = TypeVar("T")

NAME = socket.gethostname()

_moving = threading.Lock()


def start_embedded(settings: Settings, isolate: bool = False) -> Session:
    """With `isolate`, or once this process has broken its CUDA context, a child runs the tasks."""
    with contextlib.ExitStack() as stack:
        if isolate or (settings.device != "cpu" and fault()):
            runtime: Runtime = _InChild(child := Child(settings.device))
            greeting, in_process = child.greeting, False
        else:
            runtime, greeting, in_process = *_in_process(settings.device), True
        stack.callback(runtime.close)
        if greeting.no_gpu:
            log.warning("found no GPU (%s); using the CPU", greeting.no_gpu)
        _quieten_dask()
        loop = stack.enter_context(_LoopThread())
        backend, lease = greeting.backend, secrets.token_hex(16)
        report = DeviceReport(backend, backend, greeting.model, lease, **greeting.facts)
        heartbeat = Heartbeat(NAME, secrets.token_hex(8), (report,))
        scheduler = loop.run(start_scheduler(heartbeat))
        stack.callback(lambda: loop.run(scheduler.close()))
        worker = loop.run(
            start_worker(
                scheduler.address, name=NAME, lease=lease, options=runtime.options, runtime=runtime
            )
        )
        stack.callback(lambda: loop.run(worker.close(executor_wait=False)))
        client = Client(scheduler.address, loop=loop.tornado, set_as_default=False)
        stack.callback(client.close)
        streamline(worker.batched_stream)
        closing = stack.pop_all()
        session = Session(client, closing.close, in_process, backend)
        threads = ThreadPoolExecutor(TASK_THREADS, "gpugrid-task")
        closing.callback(threads.shutdown, wait=False, cancel_futures=True)
        session.shortcut = lambda call, stop: threads.submit(runtime.perform, call, NAME, stop)
        device = "gpu" if backend == "cuda" else "cpu"
        runtime.on_fault = partial(_move_out, session, closing, replace(settings, device=device))
        return session


def _in_process(device: str) -> tuple[Runtime, Greeting]:
    runtimes = []

    def open_engine(options: EngineOptions) -> Engine:
        runtimes.append(Runtime(options))
        return runtimes[-1].engine()

    _, greeting = choose(device, open_engine)
    return runtimes[-1], greeting


def _move_out(
    session: Session, closing: contextlib.ExitStack, settings: Settings, why: str
) -> None:
    """A broken CUDA context cannot be replaced, so later jobs go to a grid with a child."""
    with _moving:
        if not session.successor:
            hush_destructors()
            log.warning("a kernel broke this process's CUDA context (%s); using a child", why)
            session.successor = start_embedded(settings, isolate=True)
            closing.callback(session.successor.close)


class _InChild(Runtime):
    def __init__(self, child: Child) -> None:
        super().__init__(EngineOptions(child.greeting.backend))
        self._child = child

    def perform(
        self, call: Callable[[Context], Any], worker: str, cancelled: Callable[[], bool]
    ) -> Outcome:
        return self._child.perform(call, worker, cancelled)

    def close(self) -> None:
        self._child.close()


def _quieten_dask() -> None:
    """Dask logs each start and stop to the caller's stderr. A level that the user set stays."""
    logger = logging.getLogger("distributed")
    if logger.level == logging.INFO:
        logger.setLevel(logging.CRITICAL)


class _LoopThread:
    """An event loop of our own, since a notebook's is already running."""

    def __enter__(self) -> "_LoopThread":
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="gpugrid", daemon=True)
        self._thread.start()
        self.tornado = self.run(_current_loop())
        return self

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def __exit__(self, *_: object) -> None:
        self.run(_cancel_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self.tornado.close()


async def _current_loop() -> IOLoop:
    return IOLoop.current()


async def _cancel_tasks() -> None:
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait(others, timeout=1)
