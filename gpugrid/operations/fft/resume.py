"""Checkpoints beside an unfinished output, from which --resume goes on.

Two are kept. The recent one costs no flush, and holds while the machine has not restarted,
since a killed process leaves the page cache whole. The durable one follows a flush.
"""

import contextlib
import json
import os
import threading
import time
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from gpugrid.data.output_file import OutputFile
from gpugrid.errors import InputError
from gpugrid.operations.fft.assembly import Assembly
from gpugrid.operations.fft.plan import FftPlan
from gpugrid.operations.fft.sums import Sums

VERSION = 1
RECENT_EVERY_S = 0.1
DURABLE_EVERY_S = 10.0


class Checkpoints:
    """Saves and loads the progress of one output file."""

    def __init__(self, file: OutputFile, plan: FftPlan, fingerprint: str) -> None:
        self._file, self._plan = file, plan
        self._recent, self._durable = f"{file.part}.recent", f"{file.part}.durable"
        self._identity = {"input": fingerprint, "settings": plan.settings()}
        self._boot = _boot_id()
        self._recent_due = 0.0
        self._durable_due = time.monotonic() + DURABLE_EVERY_S
        self._flusher: threading.Thread | None = None
        self._lock = threading.Lock()
        self._removed = False
        self.saved = False

    def load(self) -> Assembly | None:
        """Where the earlier run got to. Raises InputError if it was another job."""
        for path in (self._recent, self._durable):
            try:
                with np.load(path, allow_pickle=False) as stored:
                    state, carry = json.loads(stored["state"].item()), stored["carry"]
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                continue
            self._check(state)
            same_file = state["file"] == self._file_identity()
            if same_file and (path == self._durable or state["boot"] == self._boot):
                self.saved = True
                spec, frames = self._plan.spec, state["frames"]
                sums = Sums(frames - frames % spec.group, frames, carry) if carry.size else None
                return Assembly(spec, frames, state["bad_frames"], sums)
        return None

    def _check(self, state: dict[str, Any]) -> None:
        prefix, fix = f"cannot resume {self._file.name}", "run without --resume to start again"
        if state["version"] > VERSION:
            raise InputError(f"{prefix}: a newer gpugrid began it; upgrade, or {fix}")
        if state["input"] != self._identity["input"]:
            raise InputError(f"{prefix}: the input has changed; {fix}")
        for name, now in self._plan.settings().items():
            if (then := state["settings"].get(name, now)) != now:
                raise InputError(f"{prefix}: {name} changed from {then} to {now}; {fix}")

    def note(self, assembly: Assembly) -> None:
        """Say that everything up to here has been written. Saves now and then."""
        now = time.monotonic()
        if now >= self._recent_due:
            self._save(self._recent, assembly, flush=False)
            # A large carry is slow to write: spend a twentieth of the time at most.
            self._recent_due = now + max(RECENT_EVERY_S, 20 * (time.monotonic() - now))
        if now >= self._durable_due and not (self._flusher and self._flusher.is_alive()):
            self._durable_due = now + DURABLE_EVERY_S
            arguments = os.dup(self._file.fd), replace(assembly)
            self._flusher = threading.Thread(target=self._flush, args=arguments, daemon=True)
            self._flusher.start()

    def _flush(self, fd: int, assembly: Assembly) -> None:
        try:
            with contextlib.suppress(OSError):
                os.fsync(fd)
                self._save(self._durable, assembly, flush=True)
        finally:
            os.close(fd)

    def _save(self, path: str, assembly: Assembly, flush: bool) -> None:
        # A checkpoint that cannot be written must not fail a job whose output can.
        with self._lock, contextlib.suppress(OSError):
            if self._removed:
                return
            state = {
                "version": VERSION,
                **self._identity,
                "file": self._file_identity(),
                "boot": self._boot,
                "frames": assembly.frames,
                "bad_frames": assembly.bad_frames,
            }
            carry = assembly.carry.values if assembly.carry else np.empty(0)
            with open(f"{path}.new", "wb") as stream:
                np.savez(stream, state=json.dumps(state), carry=carry)
                if flush:
                    stream.flush()
                    os.fsync(stream.fileno())
            if not flush:  # ext4 flushes a file that replaces another
                Path(path).unlink(missing_ok=True)
            os.replace(f"{path}.new", path)
            self.saved = True

    def clear(self) -> None:
        for path in (self._recent, self._durable):
            for name in (path, f"{path}.new"):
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


def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(psutil.boot_time())
