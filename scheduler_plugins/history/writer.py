"""Writes the totals to the history, off the scheduler's loop, and answers from it."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from gpugrid.scheduler_plugins.history import database, report
from gpugrid.scheduler_plugins.history.totals import StateSpan, Totals

logger = logging.getLogger("gpugrid.scheduler")
T = TypeVar("T")


class HistoryWriter:
    """Owns the history's database, and the thread that uses it."""

    def __init__(self, totals: Totals, past: database.HistoryDatabase) -> None:
        self._totals, self._history = totals, past
        self._thread = ThreadPoolExecutor(1, "gpugrid-history")
        self._failing = False

    async def flush(self) -> None:
        try:
            await self._run(self._history.append, self._totals.drain(), time.time())
        except sqlite3.Error as error:
            if not self._failing:
                logger.warning(f"cannot write the history ({error}); jobs go on without it")
            self._failing = True
        else:
            self._failing = False

    async def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        return await self._run(lambda: query(self._history.db))

    async def spans(self, last_s: float) -> list[StateSpan]:
        return await self.read(lambda db: database.spans(db, time.time() - last_s))

    async def report(self, last_s: float | None = None) -> dict[str, Any]:
        await self.flush()
        since = time.time() - last_s if last_s else 0.0
        summary = await self.read(lambda db: report.summarise(db, since))
        return {**summary, "damaged": str(file)} if (file := self._history.damaged) else summary

    async def close(self) -> None:
        await self.flush()
        await self._run(self._history.db.close)
        self._thread.shutdown()

    async def _run(self, function: Callable[..., T], *args: Any) -> T:
        def call() -> T:
            try:
                return function(*args)
            except sqlite3.DatabaseError as error:
                if type(error) is not sqlite3.DatabaseError:  # its subclasses do not mean damage
                    raise
            self._history.db.close()
            self._history.start_afresh()
            return function(*args)

        return await asyncio.get_running_loop().run_in_executor(self._thread, call)
