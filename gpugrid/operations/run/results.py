"""The folder that a job of programs fills: one folder for each task, and tasks.csv."""

import contextlib
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from gpugrid.blobs.folder import in_threads
from gpugrid.client import log
from gpugrid.client.jobs.origin import Origin, write_origins
from gpugrid.client.written import OLD_MARK, OWN, WrittenFiles, fetching_into, has_old_mark, writing
from gpugrid.data.archive import place_in, unpack
from gpugrid.errors import InputError, JobError
from gpugrid.operations.run import checkpoints
from gpugrid.operations.run.plan import LOG_FILES
from gpugrid.operations.run.project import holds_results
from gpugrid.operations.run.sweep import Sweep
from gpugrid.operations.task_table import TABLE, TaskRow, metric_names, write_table
from gpugrid.protocol.attempts import Checkpoint, LogName

SAVE_FOLDER = "checkpoint"  # in the folder of a task that is not done
_MOST_WARNINGS = 10
_ROWS_PER_S = 5000  # an attached job rewrites its table each second, or less often to stay below


def check_free(path: Path, force: bool) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is not a folder; name another with -o")
    if force or not path.exists():
        return
    if names := [name for name in os.listdir(path) if not name.startswith(OWN)]:
        effect = "write among its files, which all stay"
        if holds_results(path):
            effect = (
                f"remove an earlier job's results from it: {TABLE}, and the files of"
                f" {sum(map(str.isdigit, names))} task(s). What you added or changed stays"
            )
        raise InputError(
            f"{path} is not empty; name another folder with -o, or pass --force to {effect}"
        )


def default_folder(job: int) -> Path:
    """job-ID, or with a further number where another grid's job has taken that."""
    names = itertools.chain([f"job-{job}"], (f"job-{job}.{n}" for n in itertools.count(2)))
    return Path(next(name for name in names if not os.path.lexists(name)))


class ResultFolder:
    """Nothing that a task sends is written outside its own folder in here."""

    def __init__(self, path: Path, sweep: Sweep) -> None:
        self.path, self.sweep, self.written = path, sweep, WrittenFiles(path)
        self.rows: dict[int, TaskRow] = {}
        self._warned: Counter[str] = Counter()
        self._lock, self._closed = threading.RLock(), threading.Event()

    @classmethod
    @contextlib.contextmanager
    def fetching(cls, path: Path, sweep: Sweep, job: str, force: bool) -> Iterator["ResultFolder"]:
        """For a fetch, which adds to those of the same `job` before it, and ends on disk."""
        with fetching_into(path):
            folder = cls(path, sweep)
            if folder.written.job != job and not has_old_mark(path, job):
                check_free(path, force)
                folder._clear()
            folder.written.job, folder.written.restores = job, force
            folder.written.save()
            (path / OLD_MARK).unlink(missing_ok=True)
            try:
                yield folder
            finally:
                folder.written.save(flush=True)

    def create(self, origin: Origin | None = None) -> None:
        """For an attached job, whose table follows its tasks until `close`."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._clear()
            with self.written.stage() as stage:
                write_origins(stage, [origin] if origin else [])
            self.written.save()
        self.write_table(is_empty=True)  # a long one would hold the first task up
        threading.Thread(target=self._follow, name="gpugrid-table", daemon=True).start()

    def close(self) -> None:
        with self._lock, writing(self.path):
            self._closed.set()
            self.write_table()
            self.written.save()

    def _follow(self) -> None:
        shown = None
        while not self._closed.wait(max(1.0, self.sweep.count / _ROWS_PER_S)):
            with self._lock, contextlib.suppress(JobError):  # `close` will meet it too
                if shown != (shown := self.rows.copy()):
                    self.write_table()

    def _clear(self) -> None:
        """Remove an earlier job's results."""
        written = self.written
        (self.path / OLD_MARK).unlink(missing_ok=True)
        if not written.digests and holds_results(self.path):  # known only by their names
            logs = (f"[0-9]*/{start}{name}" for name in LOG_FILES for start in ("", "attempt-*."))
            for file in (file for pattern in (TABLE, *logs) for file in self.path.glob(pattern)):
                written.note(file.relative_to(self.path).as_posix())
        written.remove(written.digests)
        written.job = ""
        if left := sorted(each for each in self.path.glob("*/") if each.name.isdigit()):
            log.warning(
                "%d task folder(s), such as %s, keep files that may be yours", len(left), left[0]
            )

    def log_path(self, task: int, name: LogName) -> Path:
        return self.path / str(task) / f"{name}.log"

    def begin(self, task: int, attempt: int, worker: str = "") -> None:
        """Start empty logs, and keep those of the attempt before under its number."""
        with self._lock, writing(self.path):
            for name in LOG_FILES:
                if attempt > 1 and (last := self.path / str(task) / name).exists():
                    earlier = f"{task}/{log_name(name, attempt - 1, attempt)}"
                    last.replace(self.written.make_way(earlier))
                    self.written.note(earlier)
                self.written.make_way(f"{task}/{name}").write_bytes(b"")
            values = self.sweep.parameters(task)
            self.rows[task] = TaskRow(task, values, "running", attempts=attempt, worker=worker)

    def log(self, task: int, name: LogName, data: bytes) -> None:
        with writing(self.path), open(self.log_path(task, name), "ab") as file:
            file.write(data)

    def finish(
        self,
        row: TaskRow,
        archive: memoryview | None,
        saved: Checkpoint | None,
        recall: Callable[[str], bytes],
    ) -> None:
        """Write what an attached task has left."""
        with self._lock, writing(self.path):
            if archive or saved:
                with self.written.stage() as stage:
                    self.unpack(stage, row.task, archive, saved, recall)
            for name in LOG_FILES if row.attempts else ():
                self.written.note(f"{row.task}/{name}")
            self.rows[row.task] = row

    def unpack(
        self,
        stage: Path,
        task: int,
        archive: memoryview | None,
        saved: Checkpoint | None,
        recall: Callable[[str], bytes],
    ) -> None:
        """A task's files, and in `checkpoint` the last save of one that did not finish."""
        renamed = unpack(archive, place_in(stage, str(task))) if archive else {}

        def note(old: str, new: str) -> None:
            renamed[f"{SAVE_FOLDER}/{old}"] = f"{SAVE_FOLDER}/{new}"

        if saved:
            if (folder := place_in(stage, f"{task}/{SAVE_FOLDER}")).exists():
                names = ("own-" * n + folder.name for n in itertools.count(1))
                free = next(each for each in names if not folder.with_name(each).exists())
                renamed[folder.name] = folder.rename(folder.with_name(free)).name
            checkpoints.restore(saved, folder, partial(in_threads, recall), note)
        why = "as it cannot have that name here"
        self.warn(task, (f"{old} is saved as {new}, {why}" for old, new in renamed.items()))

    def warn(self, task: int, warnings: Iterable[str]) -> None:
        """Pass a task's warnings on, unless another has said the same."""
        for warning in warnings:
            self._warned[warning] += 1
            if self._warned[warning] == 1 and len(self._warned) <= _MOST_WARNINGS:
                log.warning("task %d: %s", task, warning)

    def write_table(self, is_empty: bool = False) -> None:
        with self._lock, writing(self.path), self.written.stage() as stage:
            rest = "cancelled" if self._closed.is_set() else "waiting"
            rows = (
                self.rows.get(task) or TaskRow(task, self.sweep.parameters(task), rest)
                for task in range(0 if is_empty else self.sweep.count)
            )
            metrics = metric_names(row for _, row in sorted(self.rows.items()))
            write_table(stage / TABLE, self.sweep.names, metrics, rows)


def log_name(file: str, attempt: int, last_attempt: int) -> str:
    return file if attempt == last_attempt else f"attempt-{attempt}.{file}"
