"""A lent worker's life: it joins, works, and retires when it only sits on VRAM."""

import asyncio
import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from distributed import Worker
from distributed.worker import WORKER_ANY_RUNNING

from gpugrid.config import Settings
from gpugrid.config.network import Tls
from gpugrid.connect import security_for
from gpugrid.ops.runtime import Runtime
from gpugrid.pipeline.cuda import NoGpu
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.workers.dask_worker import start_worker
from gpugrid.workers.lines import Channel, Message

_POLL_S = 0.1


class _LentRuntime(Runtime):
    """If CUDA does not start, the machine is at fault, so the task must move on and not fail."""

    def __init__(self, options: EngineOptions, agent: Channel) -> None:
        super().__init__(options)
        self._agent = agent

    def engine(self) -> Engine:
        try:
            return super().engine()
        except NoGpu as error:
            self._agent.send(unfit=str(error))
            os._exit(1)

    def warm(self) -> None:
        with contextlib.suppress(NoGpu):  # the first task will meet it again
            super().warm()


async def serve(agent: Channel, order: Message, options: EngineOptions) -> str:
    """Returns why the worker left."""
    files = {name: Path(f"{name}.pem").absolute() for name in order["tls"]}
    for name, file in files.items():
        file.write_text(order["tls"][name])
    runtime = _LentRuntime(options, agent)
    worker = await start_worker(
        order["scheduler"],
        name=order["name"],
        lease=order["lease"],
        options=options,
        security=security_for(order["scheduler"], Settings(tls=Tls(**files))),
        ports=order["ports"] and range(*order["ports"]),
        runtime=runtime,
    )
    agent.send(ready=True)
    threading.Thread(target=runtime.warm, daemon=True).start()
    return await until_done(worker, has_cuda_context, order["release_after_s"])


async def until_done(worker: Worker, holds_vram: Callable[[], bool], release_after_s: float) -> str:
    """Only the end of the process frees a CUDA context, so an unused worker makes way."""
    used_at, tasks_seen = time.monotonic(), 0
    while worker.status in WORKER_ANY_RUNNING:
        await asyncio.sleep(_POLL_S)
        state = worker.state
        if state.executing or state.long_running or state.executed_count != tasks_seen:
            used_at, tasks_seen = time.monotonic(), state.executed_count
        elif time.monotonic() - used_at > release_after_s:
            if holds_vram() and await _hand_over(worker):
                return "it had no work, and gave up its VRAM"
            used_at = time.monotonic()
    return "the scheduler closed its connection"


async def _hand_over(worker: Worker) -> bool:
    """Move the results that clients still hold to other workers. False if they must stay."""
    on_device = any(hasattr(value, "__cuda_array_interface__") for value in worker.data.values())
    if on_device or worker.state.actors:
        return False
    with contextlib.suppress(OSError):
        retired = await worker.scheduler.retire_workers(workers=[worker.address], remove=True)
        return worker.address in retired
    return False


def has_cuda_context() -> bool:
    """Whichever library made it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    flags, active = ctypes.c_uint(), ctypes.c_int()
    failed = driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
    return not failed and bool(active.value)
