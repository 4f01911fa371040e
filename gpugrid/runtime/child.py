"""Runs an embedded grid's tasks in a child process, which is replaced when it crashes.

The two share one socket pair, so there is nothing for another user to connect to.
"""

import contextlib
import json
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from gpugrid.errors import JobError, WorkerCrashed, describe_exit
from gpugrid.runtime.child_main import LocalDevice
from gpugrid.runtime.context import Call, Outcome

_POLL_S = 0.05
_GRACE_S = 1.0  # for a cancelled task to end, which is cheaper than a new process
# The caller's import path, but never its script.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    " from gpugrid.runtime.child_main import main; main()"
)


class Child:
    """A child process that runs one task at a time, so that a crash is that task's doing."""

    def __init__(self, device: str) -> None:
        self._process = _Process(device)
        self.device = self._process.device()
        self._turn, self._changing = threading.Lock(), threading.Lock()
        self._closed = False

    def perform(self, call: Call, worker: str, cancelled: Callable[[], bool]) -> Outcome:
        with self._turn:
            try:
                outcome: Outcome = self._living(cancelled).ask((call, worker), cancelled)
            except JobError as error:
                return Outcome(None, error, worker)
            if isinstance(outcome.error, WorkerCrashed):
                self._process.end()
            return outcome

    def _living(self, cancelled: Callable[[], bool]) -> "_Process":
        with self._changing:
            if self._closed or cancelled():
                raise JobError("the job was cancelled")
            if not self._process.has_ended():
                return self._process
            self._process.end()
            self._process = _Process("gpu" if self.device.backend == "cuda" else "cpu")
        self._process.device()
        return self._process

    def close(self) -> None:
        with self._changing:
            self._closed = True
            self._process.end()


class _Process:
    def __init__(self, device: str) -> None:
        self._socket, theirs = socket.socketpair()
        started: Future[subprocess.Popen[bytes]] = Future()
        with theirs:
            name, arguments = "gpugrid-child", (device, theirs.fileno(), started)
            threading.Thread(target=_keep, args=arguments, name=name, daemon=True).start()
            self._popen = started.result()

    def device(self) -> LocalDevice:
        try:
            answer = self._receive(bool)
        except WorkerCrashed as error:
            raise JobError(f"the worker did not start: {error}") from None
        if isinstance(answer, Exception):
            self.end()
            raise answer
        assert isinstance(answer, LocalDevice)
        return answer

    def ask(self, request: object, cancelled: Callable[[], bool]) -> Any:
        with contextlib.suppress(OSError), self._socket.makefile("wb") as stream:
            pickle.dump(request, stream, protocol=5)
        return self._receive(cancelled)

    def _receive(self, cancelled: Callable[[], bool]) -> Any:
        wanted_at = time.monotonic()
        try:
            with contextlib.suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
                poller = select.poll()
                poller.register(self._socket, select.POLLIN)
                while not poller.poll(1e3 * _POLL_S):
                    if self.has_ended():  # a process that it forked may hold the socket open
                        raise EOFError
                    if not cancelled():
                        wanted_at = time.monotonic()
                    elif time.monotonic() - wanted_at > _GRACE_S:
                        raise JobError("the job was cancelled")
                with self._socket.makefile("rb") as stream:
                    return pickle.load(stream)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(_GRACE_S)
        except BaseException:
            self.end()
            raise
        raise WorkerCrashed(
            f"it crashed its worker ({describe_exit(self.end())});"
            " look for a fault in its code, or for too much memory use"
        )

    def has_ended(self) -> bool:
        return self._popen.poll() is not None

    def end(self) -> int:
        self._popen.kill()
        self._socket.close()
        return self._popen.wait()


def _keep(device: str, channel: int, started: Future[subprocess.Popen[bytes]]) -> None:
    """The child dies with the thread that started it, so this one stays as long as it does."""
    path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
    try:
        popen = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, device, str(channel), path],
            stdin=subprocess.DEVNULL,
            pass_fds=[channel],
            process_group=0,  # Ctrl-C is for the caller to handle
        )
    except OSError as error:
        started.set_exception(JobError(f"the worker did not start: {error}"))
    else:
        started.set_result(popen)
        popen.wait()
