"""Keeps each desk's model up with its history."""

import functools
import sqlite3
import time

from gpugrid.scheduler_plugins.history import database
from gpugrid.scheduler_plugins.history.idle_model import WEEK_S, IdleModel, fit, idle_spans
from gpugrid.scheduler_plugins.history.writer import HistoryWriter
from gpugrid.scheduler_plugins.placement.desks import local_clock
from gpugrid.scheduler_plugins.state import PoolState

_REMEMBERED_S = 8 * WEEK_S
_REFIT_S = 6 * 3600.0
_DESKS_AT_A_TIME = 10


class Learner:
    """Fits a desk's model, off the scheduler's loop, whenever the desk is lent anew."""

    def __init__(self, pool: PoolState, writer: HistoryWriter) -> None:
        self._pool, self._writer = pool, writer
        self._fitted: dict[str, tuple[float, str]] = {}  # by worker's name: when, and its lease

    async def update(self) -> None:
        now, due = time.monotonic(), []
        for device in self._pool.roster:
            at, lease = self._fitted.get(device.name, (now - _REFIT_S, None))
            if device.report.lease and (device.report.lease != lease or now - at > _REFIT_S):
                due.append((at, device.name, device.report.lease))
        for _, name, lease in sorted(due)[:_DESKS_AT_A_TIME]:
            self._fitted[name] = now, lease
            try:
                model = await self._writer.read(functools.partial(_model, name))
            except sqlite3.Error:  # the writer warns of a history that fails
                continue
            self._pool.dispatcher.desks.learn(name, model)


def _model(name: str, db: sqlite3.Connection) -> IdleModel | None:
    spans = idle_spans(database.device_spans(db, name, time.time() - _REMEMBERED_S))
    shifted = ((span, local_clock(span.start) - span.start) for span in spans)
    return fit([span._replace(start=span.start + by, end=span.end + by) for span, by in shifted])
