"""The handlers that answer questions about the pool."""

import asyncio
import time
from typing import Any

from distributed.comm.addressing import get_address_host
from distributed.comm.core import Comm
from distributed.versions import get_versions

from gpugrid.protocol.messages import KEY, packages
from gpugrid.scheduler_plugins.plugin import Placement
from gpugrid.scheduler_plugins.status import views


def answer_queries(placement: Placement) -> None:
    scheduler, pool = placement.scheduler, placement.pool

    def status() -> dict[str, Any]:
        return views.status(pool, time.monotonic())

    def why(job: str | None = None) -> dict[str, Any]:
        return views.why(pool, job, time.monotonic())

    def job(job: str) -> dict[str, Any]:
        return views.progress(pool, job)

    def versions() -> dict[str, Any]:
        lenders = {worker.device.name: worker.packages for worker in pool.workers.values()}
        return {**lenders, "scheduler": _packages()}

    async def probe(comm: Comm, port: int | None = None) -> dict[str, Any]:
        """With `port`, also whether the scheduler can connect back to the caller on it."""
        reached = await _reaches(get_address_host(comm.peer_address), port) if port else None
        return {"time": time.time(), "versions": _packages(), "reached": reached}

    for handler in (status, why, job, versions, probe):
        scheduler.handlers[f"{KEY}_{handler.__name__}"] = handler


def _packages() -> dict[str, str | None]:
    return {**get_versions()["packages"], KEY: packages().get(KEY)}


async def _reaches(host: str, port: int) -> bool:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), 2)
    except OSError:
        return False
    writer.close()
    return True
