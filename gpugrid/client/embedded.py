"""A grid of one worker inside the caller's process.

Its parts talk through Dask's in-process transport. So there is no port for another user to
reach, no child process to outlive the caller or to import its script, and no copy between the
caller's arrays and the pipeline.
"""

import asyncio
import contextlib
import logging
import secrets
import socket
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from distributed import Client
from tornado.ioloop import IOLoop

from gpugrid.client.session import Session, log, streamline
from gpugrid.config import Settings
from gpugrid.errors import InputError
from gpugrid.messages import DeviceReport, Heartbeat
from gpugrid.ops.runtime import Runtime
from gpugrid.pipeline.cuda import NoGpu
from gpugrid.pipeline.engine import EngineOptions
from gpugrid.scheduler_plugins.server import start_embedded as start_scheduler
from gpugrid.workers.dask_worker import start_worker

T = TypeVar("T")

NAME = socket.gethostname()


def start_embedded(settings: Settings) -> Session:
    with contextlib.ExitStack() as stack:
        runtime = _choose_runtime(settings.device)
        stack.callback(runtime.close)
        _quieten_dask()
        loop = stack.enter_context(_LoopThread())
        device, lease = runtime.engine().device, secrets.token_hex(16)
        report = DeviceReport(
            id=device.backend,
            backend=device.backend,
            model=device.model,
            lease=lease,
            **device.facts(),
        )
        heartbeat = Heartbeat(NAME, secrets.token_hex(8), (report,))
        scheduler = loop.run(start_scheduler(heartbeat))
        stack.callback(lambda: loop.run(scheduler.close()))
        worker = loop.run(
            start_worker(scheduler.address, name=NAME, lease=lease, options=runtime.options)
        )
        stack.callback(lambda: loop.run(worker.close(executor_wait=False)))
        client = Client(scheduler.address, loop=loop.tornado, set_as_default=False)
        stack.callback(client.close)
        streamline(worker.batched_stream)
        return Session(client, stack.pop_all().close, in_process=True, backend=device.backend)


def _choose_runtime(device: str) -> Runtime:
    if device != "cpu":
        runtime = Runtime(EngineOptions("cuda"))
        try:
            runtime.engine()
            return runtime
        except NoGpu as error:
            if device == "gpu":
                raise InputError(f"found no GPU: {error}; or pass --device cpu") from None
            log.warning("found no GPU (%s); using the CPU", error)
    return Runtime(EngineOptions("cpu"))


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
