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
# SQLite before 3.35 needs each upsert to name its columns.
_ADD_SPAN = """INSERT INTO spans VALUES (?, ?, ?, ?)
    ON CONFLICT (device, start, state) DO UPDATE SET end = excluded.end"""
_ADD_WORK = """INSERT INTO work VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (device, user, until) DO UPDATE SET
    tasks = tasks + excluded.tasks, bytes = bytes + excluded.bytes,
    seconds = seconds + excluded.seconds, wasted_s = wasted_s + excluded.wasted_s,
    lost = lost + excluded.lost"""


class HistoryDatabase:
    """The history's file, open for writing by one thread at a time. With none, it is in memory."""

    def __init__(self, file: Path | None, max_rows: int = MAX_ROWS) -> None:
        self._file, self._max_rows = file, max_rows
        self.damaged: Path | None = None  # where a damaged file was put
        try:
            self.db = _create(file)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise InputError(f"{file}: {error}; choose another folder with --state") from None
            logger.warning(f"{file}: {error}; this run's history is kept in memory only")
            self.db = _create(None)
        except sqlite3.DatabaseError:
            self.start_afresh()

    def start_afresh(self) -> None:
        """Set a damaged file aside, with its log."""
        assert self._file
        self.damaged = self._file.with_suffix(f".damaged-{time.time():.0f}")
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{self._file}{suffix}").rename(f"{self.damaged}{suffix}")
        logger.warning(f"the history is damaged; starting a new one, and keeping {self.damaged}")
        self.db = _create(self._file)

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


def device_spans(db: sqlite3.Connection, device: str, since: float) -> list[StateSpan]:
    """One device's that reach past `since`, whole and in order."""
    query = "SELECT * FROM spans WHERE device = ? AND end > ? ORDER BY start"
    return [StateSpan(*row) for row in db.execute(query, [device, since])]


@contextlib.contextmanager
def reading(file: Path) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True)) as db:
            _check_version(db, file)
            yield db
    except sqlite3.OperationalError as error:
        raise InputError(f"{file}: {error}; check --state, or pass --scheduler") from None
    except sqlite3.DatabaseError:
        fix = "the scheduler sets it aside and begins a new one when it next starts"
        raise InputError(f"{file} is damaged; {fix}") from None


def _create(file: Path | None) -> sqlite3.Connection:
    db = sqlite3.connect(file or ":memory:", check_same_thread=False)
    try:
        _check_version(db, file)
        if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError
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
