"""The folder that a job of programs fills: one folder for each task, and tasks.csv."""

import contextlib
import csv
import itertools
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpugrid.client import log
from gpugrid.client.jobs.kept import UnfinishedMark
from gpugrid.data.archive import place_in
from gpugrid.errors import InputError, JobError
from gpugrid.operations.run import checkpoints, spool
from gpugrid.operations.run.plan import LOG_FILES
from gpugrid.operations.run.project import holds_results
from gpugrid.operations.run.sweep import RESULT_COLUMNS, Sweep
from gpugrid.protocol.attempts import Checkpoint, LogName

TABLE = "tasks.csv"
_MOST_WARNINGS = 10


@dataclass(frozen=True)
class TaskRow:
    """What became of one task of a job of programs: its row of tasks.csv."""

    task: int
    parameters: dict[str, str]
    state: str  # waiting, running, done, failed or cancelled
    exit_status: int | None = None
    attempts: int = 0
    seconds: float | None = None
    worker: str = ""


def check_free(path: Path, force: bool) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is not a folder; name another with -o")
    if not force and path.exists() and any(path.iterdir()):
        raise InputError(f"{path} is not empty; name another folder with -o, or pass --force")


def default_folder(job: int) -> Path:
    """job-ID, or with a further number where another grid's job has taken that."""
    names = itertools.chain([f"job-{job}"], (f"job-{job}.{n}" for n in itertools.count(2)))
    return Path(next(name for name in names if not os.path.lexists(name)))


class ResultFolder:
    """Nothing that a task sends is written outside its own folder in here."""

    def __init__(self, path: Path, sweep: Sweep) -> None:
        self.path, self._sweep = path, sweep
        self.rows: dict[int, TaskRow] = {}
        self._warned: Counter[str] = Counter()

    def create(self) -> None:
        """Make the folder, or clear it of an earlier job's results."""
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / UnfinishedMark.NAME).unlink(missing_ok=True)
            if holds_results(self.path):
                for each in self.path.iterdir():
                    if each.name.isdigit() and (each / LOG_FILES[0]).exists():
                        shutil.rmtree(each, ignore_errors=True)
        self.write_table(None)

    def log_path(self, task: int, name: LogName) -> Path:
        return self.path / str(task) / f"{name}.log"

    def begin(self, task: int, attempt: int) -> None:
        """Start empty logs, and keep those of the attempt before under its number."""
        with self._writing():
            for name in LOG_FILES:
                log = place_in(self.path, f"{task}/{name}")
                if attempt > 1 and log.exists():
                    log.replace(log.with_name(f"attempt-{attempt - 1}.{name}"))
                log.write_bytes(b"")

    def log(self, task: int, name: LogName, data: bytes) -> None:
        with self._writing(), open(self.log_path(task, name), "ab") as file:
            file.write(data)

    def add_outputs(self, task: int, archive: memoryview) -> None:
        with self._writing():
            renamed = spool.unpack(archive, place_in(self.path, str(task)))
        why = "as this system would take it for another of the task's files"
        self.warn(task, (f"{old} is saved as {new}, {why}" for old, new in renamed.items()))

    def add_checkpoint(self, task: int, saved: Checkpoint, recall: Callable[[str], bytes]) -> None:
        """The last save of a task that did not finish, in its folder `checkpoint`."""
        with self._writing():
            if (folder := place_in(self.path, f"{task}/checkpoint")).exists():
                folder.replace(place_in(self.path, f"{task}/own-checkpoint"))
            checkpoints.restore(saved, folder, recall)

    def warn(self, task: int, warnings: Iterable[str]) -> None:
        """Pass a task's warnings on, unless another has said the same."""
        for warning in warnings:
            self._warned[warning] += 1
            if self._warned[warning] == 1 and len(self._warned) <= _MOST_WARNINGS:
                log.warning("task %d: %s", task, warning)

    def write_table(self, rest: str | None) -> None:
        """`rest` is the state of the tasks that have no row; with None they are left out."""
        names = self._sweep.names
        with self._writing():
            partial = place_in(self.path, f".{TABLE}")
            with open(partial, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
                writer = csv.writer(file, lineterminator="\n")
                writer.writerow(["task", *map(as_cell, names), *RESULT_COLUMNS])
                for task in range(self._sweep.count) if rest else sorted(self.rows):
                    row = self.rows.get(task) or TaskRow(task, {}, rest or "")
                    values = map(as_cell, self._sweep.parameters(task).values())
                    seconds = None if row.seconds is None else f"{row.seconds:.3f}"
                    ending = row.exit_status, row.attempts, seconds, as_cell(row.worker)
                    writer.writerow([task, *values, row.state, *ending])
            partial.replace(self.path / TABLE)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = error.filename or self.path
            raise JobError(f"cannot write {where} ({error.strerror}); check -o") from None


def as_cell(text: str) -> str:
    """Text that a spreadsheet will not take for a formula. A signed number stays a number."""
    with contextlib.suppress(ValueError):
        float(text)
        return text
    return "'" + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
