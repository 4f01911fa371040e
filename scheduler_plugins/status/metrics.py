"""The pool's figures on Dask's own Prometheus endpoint."""

import time
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpugrid.protocol.messages import State
from gpugrid.scheduler_plugins.jobs.board import JobBoard
from gpugrid.scheduler_plugins.state import PoolState
from gpugrid.scheduler_plugins.status import views

_WORK = {
    "tasks": ("gpugrid_tasks", "Tasks finished"),
    "bytes": ("gpugrid_input_bytes", "Input that gpugrid's own jobs have processed"),
    "seconds": ("gpugrid_harvested_seconds", "Time spent on tasks"),
    "wasted_s": ("gpugrid_wasted_seconds", "Time spent on tasks that had to run again"),
    "lost": ("gpugrid_lost_tasks", "Runs and results lost with a worker"),
}


class PoolCollector(Collector):
    """Gives Prometheus the pool's figures at each scrape."""

    def __init__(self, pool: PoolState, board: JobBoard) -> None:
        self._pool, self._board = pool, board

    def collect(self) -> Iterator[Metric]:
        unfinished, totals = self._board.jobs(unfinished=True), self._pool.totals
        status = views.status(self._pool, unfinished, time.monotonic())
        states = GaugeMetricFamily(
            "gpugrid_device_state",
            "1 for the state that a device is in",
            labels=["device", "state"],
        )
        scores = GaugeMetricFamily("gpugrid_device_score", "Calibration score", labels=["device"])
        for device in status.devices:
            for state in get_args(State):
                states.add_metric([device.worker, state], state == device.state)
            if device.score:
                scores.add_metric([device.worker], device.score)
        yield from (states, scores)
        yield GaugeMetricFamily("gpugrid_waiting_tasks", "Tasks with no worker", status.waiting)
        for attribute, (name, text) in _WORK.items():
            family = CounterMetricFamily(name, text, labels=["device", "user"])
            for labels, work in totals.work.items():
                family.add_metric(labels, getattr(work, attribute))
            yield family
        exits = CounterMetricFamily(
            "gpugrid_worker_exits",
            "Workers evicted, crashed or retired",
            labels=["device", "cause"],
        )
        for labels, count in totals.exits.items():
            exits.add_metric(labels, count)
        latency = GaugeMetricFamily(
            "gpugrid_eviction_latency_seconds", "Of a device's latest eviction", labels=["device"]
        )
        for name, seconds in totals.latencies_s.items():
            latency.add_metric([name], seconds)
        yield from (exits, latency)
