"""Checkpoints beside an unfinished output, from which --resume goes on.

Two are kept. The recent one costs no flush, and holds while the machine has not restarted,
since a killed process leaves the page cache whole. The durable one follows a flush.
"""

import contextlib
import hashlib
import json
import os
import threading
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from gpugrid.data.output_file import OutputFile
from gpugrid.errors import InputError

VERSION = 1
RECENT_EVERY_S = 0.1
DURABLE_EVERY_S = 10.0


class Progress(NamedTuple):
    """How far a job has got. Its arrays no longer change."""

    counts: dict[str, int]
    arrays: dict[str, NDArray[Any]]


class Checkpoints:
    """Saves and loads the progress of one output file.

    `identity` has the job's ``input``, as a fingerprint, and its ``settings``.
    """

    def __init__(self, file: OutputFile, identity: dict[str, Any], is_growing: bool) -> None:
        self._file, self._identity, self._is_growing = file, identity, is_growing
        self._recent, self._durable = f"{file.part}.recent", f"{file.part}.durable"
        self._newest_first = self._recent, f"{self._recent}.old", self._durable
        self._boot = _boot_id()
        self._recent_due = 0.0
        self._durable_due = time.monotonic() + DURABLE_EVERY_S
        self._flusher: threading.Thread | None = None
        self._lock = threading.Lock()
        self._removed = False

    @property
    def saved(self) -> bool:
        return any(map(os.path.exists, self._newest_first))

    def load(self) -> Progress | None:
        """Where the earlier run got to. Raises InputError if it was another job."""
        for path in self._newest_first:
            try:
                with np.load(path, allow_pickle=False) as stored:
                    arrays = dict(stored)
                state = json.loads(arrays.pop("state").item())
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                continue
            self._check(state)
            (inode, size), (old_inode, old_size) = self._file_identity(), state["file"]
            same_file = inode == old_inode and (size == old_size or self._is_growing)
            same_file &= size >= state.get("bytes", 0)
            if same_file and (path == self._durable or state["boot"] == self._boot):
                return Progress(state, arrays)
        return None

    def _check(self, state: dict[str, Any]) -> None:
        prefix, fix = f"cannot resume {self._file.name}", "run without --resume to start again"
        if state["version"] > VERSION:
            raise InputError(f"{prefix}: a newer gpugrid began it; upgrade, or {fix}")
        if state["input"] != self._identity["input"]:
            raise InputError(f"{prefix}: the input has changed; {fix}")
        # The first release had none of these options.
        earlier = {"frame": state["settings"].get("size"), "detrend": False, "real": False}
        earlier |= {"operation": "fft", "integers": "samples", "axis": None} | state["settings"]
        for name, now in self._identity["settings"].items():
            if (then := earlier.get(name, now)) != now:
                raise InputError(f"{prefix}: {name} changed from {then} to {now}; {fix}")

    def note(self, progress: Callable[[], Progress]) -> None:
        """Say that everything up to here has been written. Saves now and then."""
        now = time.monotonic()
        if now >= self._recent_due:
            self._save(self._recent, progress(), flush=False)
            # A large carry is slow to write: spend a twentieth of the time at most.
            self._recent_due = now + max(RECENT_EVERY_S, 20 * (time.monotonic() - now))
        if now >= self._durable_due and not (self._flusher and self._flusher.is_alive()):
            self._durable_due = now + DURABLE_EVERY_S
            arguments = os.dup(self._file.fd), progress()
            self._flusher = threading.Thread(target=self._flush, args=arguments, daemon=True)
            self._flusher.start()

    def _flush(self, fd: int, progress: Progress) -> None:
        try:
            with contextlib.suppress(OSError):
                os.fsync(fd)
                self._save(self._durable, progress, flush=True)
        finally:
            os.close(fd)

    def _save(self, path: str, progress: Progress, flush: bool) -> None:
        # A checkpoint that cannot be written must not fail a job whose output can.
        with self._lock, contextlib.suppress(OSError):
            if self._removed:
                return
            state = {
                "version": VERSION,
                **self._identity,
                "file": self._file_identity(),
                "boot": self._boot,
                **progress.counts,
            }
            with open(f"{path}.new", "wb") as stream:
                np.savez(stream, state=json.dumps(state), **progress.arrays)  # type: ignore[arg-type]
                if flush:
                    stream.flush()
                    os.fsync(stream.fileno())
            # ext4 flushes a file that replaces another. So the last one moves aside, where `load`
            # finds it if the run ends between these steps.
            if not flush and os.path.exists(path):
                os.replace(path, f"{path}.old")
            os.replace(f"{path}.new", path)
            Path(f"{path}.old").unlink(missing_ok=True)

    def clear(self) -> None:
        for path in (self._recent, self._durable):
            for name in (path, f"{path}.new", f"{path}.old"):
                Path(name).unlink(missing_ok=True)

    def close(self) -> None:
        """Stop saving, and remove the checkpoints unless the unfinished file stays."""
        with self._lock:
            self._removed = True
            if not self._file.keep:
                self.clear()

    def _file_identity(self) -> list[int]:
        status = os.fstat(self._file.fd)
        return [status.st_ino, status.st_size]


class FinishedOutputs:
    """A list, in a folder of results, of the job that made each. --resume skips by it."""

    def __init__(self, folder: str) -> None:
        self._path = Path(folder, ".gpugrid-finished")
        self._marks: set[str] = set()
        with contextlib.suppress(OSError):
            self._marks.update(self._path.read_text("ascii", "replace").splitlines())

    def has(self, path: str, identity: dict[str, Any]) -> bool:
        return os.path.isfile(path) and _mark(path, identity) in self._marks

    def add(self, path: str, identity: dict[str, Any]) -> None:
        with contextlib.suppress(OSError), self._path.open("a", encoding="ascii") as file:
            print(_mark(path, identity), file=file)


def _mark(path: str, identity: dict[str, Any]) -> str:
    status = os.stat(path)
    facts = json.dumps([os.path.basename(path), status.st_size, status.st_mtime_ns, identity])
    return f"{VERSION} {hashlib.sha256(facts.encode()).hexdigest()}"


def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(psutil.boot_time())
