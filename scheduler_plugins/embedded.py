"""A scheduler with our plugin, in the caller's own process."""

import time

from distributed import Scheduler

from gpugrid.connect import keep_inproc_local
from gpugrid.protocol.messages import Heartbeat
from gpugrid.scheduler_plugins.admission.handlers import Admission
from gpugrid.scheduler_plugins.dask_compat.schedulers import HeadScheduler
from gpugrid.scheduler_plugins.plugin import PlacementPlugin
from gpugrid.scheduler_plugins.status.queries import answer_queries


async def start_embedded(heartbeat: Heartbeat) -> Scheduler:
    """A running scheduler with no port and no files, on which these leases never expire."""
    keep_inproc_local()
    scheduler = HeadScheduler.in_process()
    placement = PlacementPlugin(scheduler)
    Admission(placement, stream_interval_s=0.0)
    answer_queries(placement)
    placement.pool.renew(heartbeat, time.monotonic())
    await scheduler
    return scheduler
