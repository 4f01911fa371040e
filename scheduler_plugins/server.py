"""Three ways to a scheduler with our plugin: embedded, preloaded, and the head's."""

import os
import sys
import tempfile
import time
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from tornado.ioloop import PeriodicCallback

from gpugrid.connect import keep_inproc_local, parse_address
from gpugrid.messages import KEY, Heartbeat
from gpugrid.scheduler_plugins.door import Door
from gpugrid.scheduler_plugins.plugin import TICK_S, Placement
from gpugrid.scheduler_plugins.queries import answer_queries
from gpugrid.scheduler_plugins.storage import Storage


class Portless(Scheduler):
    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Open no HTTP port."""


class Services(SchedulerPlugin):
    """What a pool of machines that come and go needs, and the embedded grid does not."""

    name = f"{KEY}-services"

    def __init__(self, scheduler: Scheduler, public_host: str | None = None, port: int = 0) -> None:
        self.placement = Placement(scheduler)
        door = Door(self.placement, stream_interval_s=0.001)
        self._storage = Storage(door, public_host, port)
        answer_queries(self.placement)
        expiry = PeriodicCallback(door.expel_the_silent, TICK_S * 1000 / 2)
        scheduler.periodic_callbacks[self.name] = expiry
        scheduler.add_plugin(self)

    async def before_close(self) -> None:
        await self._storage.close()


async def start_embedded(heartbeat: Heartbeat) -> Scheduler:
    """A running scheduler with no port and no files, on which these leases never expire."""
    keep_inproc_local()
    with tempfile.TemporaryDirectory() as scratch:
        scheduler = Portless(protocol="inproc", local_directory=scratch, needs_workdir=False)
        sys.path[:] = [entry for entry in sys.path if not entry.startswith(scratch + os.sep)]
    if ttl := scheduler.periodic_callbacks.pop("worker-ttl", None):
        ttl.stop()  # a laptop's sleep must not cost it its only worker
    placement = Placement(scheduler)
    Door(placement, stream_interval_s=0.0)
    answer_queries(placement)
    placement.pool.renew(heartbeat, time.monotonic())
    await scheduler
    return scheduler


def preload(scheduler: Scheduler) -> None:
    try:
        for listener in scheduler.listeners:
            parse_address(listener.listen_address)
    except ValueError as error:
        raise SystemExit(f"gpugrid: {error}, or pass --host 127.0.0.1") from None
    Services(scheduler)
