"""The plugin with all that a pool of machines needs and the embedded grid does not."""

import contextlib
import gc
import logging

from distributed import Scheduler, SchedulerPlugin
from prometheus_client import REGISTRY
from tornado.ioloop import PeriodicCallback

from gpugrid.connect import is_loopback, parse_address
from gpugrid.errors import InputError
from gpugrid.protocol.messages import KEY
from gpugrid.scheduler_plugins.admission.handlers import CHECK_S, Door
from gpugrid.scheduler_plugins.dask_compat import patches as internals
from gpugrid.scheduler_plugins.dask_compat.safe_unpickle import Sealed
from gpugrid.scheduler_plugins.dask_compat.scatter_store import Storage
from gpugrid.scheduler_plugins.history.database import History
from gpugrid.scheduler_plugins.history.writer import Recorder
from gpugrid.scheduler_plugins.plugin import TICK_S, Placement
from gpugrid.scheduler_plugins.status.metrics import PoolCollector
from gpugrid.scheduler_plugins.status.page import add_page
from gpugrid.scheduler_plugins.status.queries import answer_queries

logger = logging.getLogger("gpugrid.scheduler")

_STREAM_INTERVAL_S = 0.001


class Services(SchedulerPlugin):
    name = f"{KEY}-services"

    def __init__(
        self, scheduler: Scheduler, history: History, public_host: str | None = None, port: int = 0
    ) -> None:
        """`public_host` and `port` are where other machines reach the storage worker."""
        placement = Placement(scheduler)
        self._scheduler, self._pool = scheduler, placement.pool
        self._gc_thresholds = gc.get_threshold()
        door = Door(placement, _STREAM_INTERVAL_S)
        internals.wrap_tasks(scheduler, Sealed)
        internals.fail_on_bad_inputs(scheduler)
        self._storage = Storage(door, public_host, port)
        self._recorder = Recorder(placement.pool.ledger, history)
        self._collector = PoolCollector(placement.pool)
        answer_queries(placement)
        scheduler.handlers[f"{KEY}_report"] = self._recorder.report
        if internals.http_address(scheduler):
            add_page(scheduler, placement.pool, self._recorder)
            REGISTRY.register(self._collector)
        self._timers = {
            f"{KEY}-leases": PeriodicCallback(door.expel_the_silent, CHECK_S * 1000),
            f"{KEY}-history": PeriodicCallback(self._recorder.flush, TICK_S * 1000),
            f"{KEY}-pace": PeriodicCallback(self._pace, TICK_S * 1000),
        }
        scheduler.periodic_callbacks.update(self._timers)
        scheduler.add_plugin(self)

    def _pace(self) -> None:
        """In a big pool, do the chores less often and tell clients of more results at a time."""
        size = len(self._pool.workers)
        internals.pace_clients(self._scheduler, _STREAM_INTERVAL_S * min(max(size / 5, 1), 50))
        for chore in (self._scheduler.periodic_callbacks[KEY], self._timers[f"{KEY}-history"]):
            chore.callback_time = TICK_S * 1000 * max(size / 200, 1)
        # Each collection walks the records of a big graph, and finds nothing among them.
        young, *older = self._gc_thresholds
        gc.set_threshold(young * (50 if len(self._scheduler.tasks) > 5000 else 1), *older)

    async def before_close(self) -> None:
        for timer in self._timers.values():
            timer.stop()
        with contextlib.suppress(KeyError):
            REGISTRY.unregister(self._collector)
        await self._storage.close()
        await self._recorder.close()


def preload(scheduler: Scheduler) -> None:
    """Install the plugin in a scheduler that `dask scheduler` has set up."""
    try:
        for listener in scheduler.listeners:
            parse_address(listener.listen_address)
    except InputError as error:
        raise InputError(f"{error}, or pass --host 127.0.0.1") from None
    if (http := internals.http_address(scheduler)) and not is_loopback(http[0]):
        scheduler.http_server.stop()
        logger.warning("the dashboard is off, as anyone could read it; give it a loopback address")
    Services(scheduler, History(None))
