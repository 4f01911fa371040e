"""The pool's past, in SQLite: spans of each state, work done, and evictions."""

import contextlib
import logging
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

from gpugrid.errors import InputError
from gpugrid.scheduler_plugins.history.totals import HistoryEntries, StateSpan

logger = logging.getLogger("gpugrid.scheduler")

VERSION = 1
MAX_ROWS = 250_000  # in each table; the oldest go first
_WORK_PERIOD_S = 300
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS spans (device TEXT, state TEXT, start REAL, end REAL,
    PRIMARY KEY (device, start, state));
CREATE INDEX IF NOT EXISTS spans_by_end ON spans (end);
CREATE TABLE IF NOT EXISTS work (device TEXT, user TEXT, until REAL, tasks INTEGER, bytes REAL,
    seconds REAL, wasted_s REAL, lost INTEGER, PRIMARY KEY (device, user, until));
CREATE TABLE IF NOT EXISTS evictions (device TEXT, at REAL, latency_s REAL);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_ADD_SPAN = "INSERT INTO spans VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET end = excluded.end"
_ADD_WORK = """INSERT INTO work VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    tasks = tasks + excluded.tasks, bytes = bytes + excluded.bytes,
    seconds = seconds + excluded.seconds, wasted_s = wasted_s + excluded.wasted_s,
    lost = lost + excluded.lost"""


class HistoryDatabase:
    """The history's file, open for writing by one thread at a time. With none, it is in memory."""

    def __init__(self, file: Path | None, max_rows: int = MAX_ROWS) -> None:
        self._max_rows = max_rows
        try:
            self.db = _create(file)
        except sqlite3.OperationalError as error:
            raise InputError(f"{file}: {error}; choose another folder with --state") from None
        except sqlite3.DatabaseError:
            assert file
            kept = file.rename(file.with_suffix(f".damaged-{time.time():.0f}"))
            logger.warning(f"the history is damaged; starting a new one, and keeping {kept}")
            self.db = _create(file)

    def append(self, entries: HistoryEntries, now: float) -> None:
        until = (now // _WORK_PERIOD_S + 1) * _WORK_PERIOD_S
        work = [(*key, until, *astuple(done)) for key, done in entries.work.items()]
        with self.db:
            self.db.executemany(_ADD_SPAN, entries.spans)
            self.db.executemany(_ADD_WORK, work)
            self.db.executemany("INSERT INTO evictions VALUES (?, ?, ?)", entries.evictions)
            for table in ("spans", "work", "evictions"):
                self.db.execute(
                    f"DELETE FROM {table} WHERE rowid <= (SELECT max(rowid) FROM {table}) - ?",
                    [self._max_rows],
                )


def spans(db: sqlite3.Connection, since: float) -> list[StateSpan]:
    """Those that reach past `since`, cut off there, by device and then in order."""
    query = "SELECT device, state, max(start, ?1), end FROM spans WHERE end > ?1 ORDER BY 1, start"
    return [StateSpan(*row) for row in db.execute(query, [since])]


@contextlib.contextmanager
def reading(file: Path) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True)) as db:
            _check_version(db, file)
            yield db
    except sqlite3.Error as error:
        raise InputError(f"{file}: {error}; check --state, or pass --scheduler") from None


def _create(file: Path | None) -> sqlite3.Connection:
    db = sqlite3.connect(file or ":memory:", check_same_thread=False)
    try:
        _check_version(db, file)
        # The log keeps the file whole whenever the process dies, and lets `report` read beside us.
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        db.executescript(_SCHEMA)
    except BaseException:
        db.close()
        raise
    return db


def _check_version(db: sqlite3.Connection, file: Path | None) -> None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise InputError(f"{file} was written by a newer gpugrid; upgrade, or move it away")
