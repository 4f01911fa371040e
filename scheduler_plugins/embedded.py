"""A scheduler with our plugin, in the caller's own process."""

import os
import sys
import tempfile
import time
from typing import Any

from distributed import Scheduler

from gpugrid.connect import keep_inproc_local
from gpugrid.protocol.messages import Heartbeat
from gpugrid.scheduler_plugins.admission.handlers import Door
from gpugrid.scheduler_plugins.plugin import Placement
from gpugrid.scheduler_plugins.status.queries import answer_queries


class Portless(Scheduler):
    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Open no HTTP port."""


async def start_embedded(heartbeat: Heartbeat) -> Scheduler:
    """A running scheduler with no port and no files, on which these leases never expire."""
    keep_inproc_local()
    with tempfile.TemporaryDirectory() as scratch:
        scheduler = Portless(protocol="inproc", local_directory=scratch, needs_workdir=False)
        sys.path[:] = [entry for entry in sys.path if not entry.startswith(scratch + os.sep)]
    placement = Placement(scheduler)
    Door(placement, stream_interval_s=0.0)
    answer_queries(placement)
    placement.pool.renew(heartbeat, time.monotonic())
    await scheduler
    return scheduler
