"""One process for a submitter's code, as its parent sees it."""

import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpugrid.blobs.task_data import TaskData
from gpugrid.data import records
from gpugrid.data.blobs import Blob
from gpugrid.data.frames import Frames, dumps
from gpugrid.data.wire import Wire
from gpugrid.errors import GridError, JobError, WorkerCrashed
from gpugrid.pipeline.engine import EngineOptions
from gpugrid.platform import isolation, launcher, limits, portable, scratch
from gpugrid.protocol.attempts import Log
from gpugrid.protocol.resources import Resources
from gpugrid.protocol.tasks import ProcessKey
from gpugrid.runtime import requests
from gpugrid.runtime.cards import CardWatch
from gpugrid.runtime.context import Fetch, Outcome, own_bytes, unknown
from gpugrid.runtime.output import Listener, OutputReader
from gpugrid.runtime.spill import Spill
from gpugrid.runtime.tickets import Posted
from gpugrid.units import MIB

_EXIT_S = 5.0  # the driver takes its time to release a large context
_TIDY_S = 5.0  # for a retired process to exit by itself; a thread of the user's may never end
_LAST_OUTPUT_S = 1.0  # of a process that has crashed, or only closed its socket
# The parent's import path, but never its script.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    " from gpugrid.runtime.reaper import main; main()"
)
# The fields of a task that its `Context` gets as they are.
_PASSED_ON = (
    *("worker", "address", "environment", "downloads", "may_change_place"),
    *("resources", "more_cards"),
)
_ANSWERED, _FAILED = memoryview(b"\0"), memoryview(b"\1")
_cards = CardWatch()


@dataclass(eq=False)
class ChildTask:
    """A pickled call, with its way back to the job's home."""

    call: Frames
    worker: str
    cancelled: Callable[[], bool] = bool
    send: Callable[[Frames], Frames] = lambda message: dumps(None)
    fetch: Fetch = own_bytes
    mean_idle_s: Callable[[], float | None] = unknown
    data: TaskData = field(default_factory=TaskData)
    address: str = "local"
    job: str | None = None
    user: str = ""
    environment: Path | None = None
    downloads: Path | None = None
    resources: Resources = Resources()  # noqa: RUF009 (it is frozen)
    more_cards: Sequence[str] = ()
    is_on_disk: bool = False  # its process is to be, since its files outgrow the memory
    may_change_place: bool = False  # between the two, for the sake of its last save
    is_alone: bool = False  # no other task may share its process
    has_shared: bool = False  # another did, so a crash may be that one's
    cancelled_at: float | None = None
    posted: Posted = field(default_factory=Posted)


class SubmitterProcess:
    """It starts clean, runs `width` tasks at a time, and takes all its children when it ends.

    On a lender it works in a folder of its own, and what it prints goes to the submitter.
    """

    def __init__(
        self,
        width: int,
        is_lent: bool,
        environment: Path | None,
        is_on_disk: bool,
        asked_bytes: int,
    ) -> None:
        self.environment = environment  # whose Python it runs on
        self.key: ProcessKey | None = None  # None until it has run a user's code
        self.user: str | None = None  # whose
        self.tasks: dict[int, ChildTask] = {}  # by socket
        self.used_at = time.monotonic()
        self.was_stopped = self._is_retiring = False
        self._is_lent = is_lent
        self._cell = isolation.new_cell() if is_lent else None
        self.spill = Spill(self.stop) if is_on_disk else None
        pairs = [socket.socketpair() for _ in range(width)]
        for end in (end for pair in pairs for end in pair):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)
        self._wires, theirs = [Wire(ours) for ours, _ in pairs], [pair[1] for pair in pairs]
        self._folder = (
            self.spill.folder if self.spill else tempfile.mkdtemp(prefix=scratch.PROCESS_PREFIX)
        )
        variables = {"PYTHONUNBUFFERED": "1"}
        if is_lent and sys.platform == "win32":
            variables["PYTHONUTF8"] = "1"  # so that a function reads and writes text as on Linux
        options: dict[str, Any] = portable.passing(*theirs)
        if is_lent:
            variables["PWD"] = self._folder
            options |= {"cwd": self._folder, "stderr": subprocess.PIPE}
        orders = json.dumps([[each.fileno() for each in theirs], self._folder, is_lent])
        python, path = sys.executable, [os.path.abspath(e) for e in sys.path if isinstance(e, str)]
        if environment:
            python = str(portable.python_in(environment))
            path.insert(0, str(portable.site_packages(environment)))
            programs = str(environment / portable.PROGRAMS)
            variables["PATH"] = os.pathsep.join([programs, *os.get_exec_path()])
        self._tree = self._cell or launcher.Tree()
        try:
            if self._cell:
                # Only a folder inside, since the worker acts on what it finds in the outer one.
                (own := Path(self._folder, "cell")).mkdir(0o700)
                self._cell.show(own, own.parent, is_writable=True)
                if environment:
                    self._cell.show(environment, environment)
                variables |= {"HOME": self._folder, isolation.INSIDE: "1"}
            self._popen = self._tree.start(
                [
                    python,
                    "-P",
                    "-c",
                    _START,
                    f"{limits.ASKED}{asked_bytes}",
                    orders,
                    json.dumps(path),
                ],
                bufsize=0,
                stdin=subprocess.PIPE,
                env=os.environ | variables,
                **options,
            )
        except (OSError, JobError) as error:
            if self._cell:
                self._cell.end()
            scratch.remove_with_task(self._folder)
            if self.spill:
                self.spill.close()
            raise JobError(f"a process for the job did not start: {error}") from None
        finally:
            for each in theirs:
                each.close()
        self.pid = self._popen.pid
        self._output = self._popen.stderr and OutputReader(self._popen.stderr)

    @property
    def has_ended(self) -> bool:
        return self.was_stopped or self._popen.poll() is not None

    def has_room(self, task: ChildTask) -> bool:
        is_taken = any(task.is_alone or other.is_alone for other in self.tasks.values())
        return len(self.tasks) < len(self._wires) and not (is_taken or self.has_ended)

    def take(self, task: ChildTask) -> int:
        """Reserve a socket for `task`."""
        line = min(set(range(len(self._wires))) - self.tasks.keys())
        self.tasks[line] = task
        for each in self.tasks.values():
            each.has_shared |= len(self.tasks) > 1
        return line

    def perform(self, line: int, options: EngineOptions) -> Outcome:
        """The outcome, whose value is still frames. Raises OSError if the process ends first."""
        task, wire, output = self.tasks[line], self._wires[line], self._output
        listener = Listener(lambda lines: task.send(records.dumps(Log(0, 0, "stderr", lines))))
        if output:
            output.listeners[line] = listener
        is_done = False
        try:
            if self._cell and task.downloads:
                self._cell.show(task.downloads, task.downloads, is_writable=True)
            if self._cell and task.environment:
                self._cell.show(task.environment, task.environment)
            header = options, {name: getattr(task, name) for name in _PASSED_ON}
            wire.send_frames([memoryview(pickle.dumps(header)), *task.call])
            with contextlib.ExitStack() as shown:
                while True:
                    request, *frames = wire.receive_frames() or [memoryview(b"")]
                    name, arguments = requests.decode(request)
                    if is_done := name == "done":
                        kind, text, *times = arguments
                        error = kind and requests.ERRORS.get(kind, JobError)(text)
                        return Outcome(frames, error, task.worker, options.backend, *times)
                    if name == "flush" and output and not output.has_ended:
                        listener.has_caught_up.wait()
                    try:
                        answer = [_ANSWERED, *self._answer(task, name, arguments, frames, shown)]
                    except (GridError, CancelledError) as failure:
                        answer = [_FAILED, *dumps(failure.with_traceback(None))]
                    wire.send_frames(answer)
        except WorkerCrashed as failure:
            return Outcome(None, failure.with_traceback(None), task.worker)
        finally:
            task.posted.clear()
            if output:
                if not output.has_ended:
                    listener.has_ended.wait(None if is_done else _LAST_OUTPUT_S)
                del output.listeners[line]

    def _answer(
        self, task: ChildTask, name: str, arguments: Any, sent: Frames, shown: contextlib.ExitStack
    ) -> Frames:
        cell, value = self._cell, None
        if name == "send":
            return task.send(sent)
        if name == "collect":
            return task.posted.collect(*arguments)
        if name == "fetch":
            return [task.fetch(Blob(*arguments))]
        if name in requests.OF_DATA:
            value = getattr(task.data, name)(*arguments)
            if cell and name in ("folder", "spans"):
                for path in [value] if name == "folder" else (Path(each.path) for each in value):
                    shown.enter_context(cell.showing(path))
        elif name == "post":
            value = task.posted.add(task.send, sent)
        elif name == "card_use":
            value = _cards.use_of(
                cell.members() if cell else arguments[0], task.resources.vram_bytes
            )
        elif name == "mean_idle_s":
            value = task.mean_idle_s()
        elif cell and name in ("mount", "unmount"):
            (cell.repeat if name == "mount" else cell.hide)(*map(Path, arguments))
        return dumps(value)

    def stop(self) -> None:
        """Start to end it. From any thread, and at once."""
        self.was_stopped = True
        assert self._popen.stdin
        if sys.platform != "linux":
            self._tree.kill()
        with contextlib.suppress(OSError, ValueError):
            self._popen.stdin.write(launcher.STOP)
        self.cut()

    def retire(self) -> None:
        """Start to end one with no task. On its user's machine it first closes its open files."""
        if self._is_lent or not self.key or self.key.runs_programs:
            self.stop()
        else:
            self.was_stopped = self._is_retiring = True
            self.cut()

    def cut(self) -> None:
        """Fail its tasks, although a process that it started may hold their sockets open."""
        for wire in self._wires:
            wire.cut()

    def wait(self) -> int:
        """Its exit status, once nothing of it is left."""
        if self._is_retiring:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(_TIDY_S)
            self.stop()
        try:
            status = self._popen.wait(_EXIT_S)
        except subprocess.TimeoutExpired:  # its code has stopped the reaper, or closed its socket
            self._tree.kill()
            status = self._popen.wait()
        if sys.platform == "win32":  # where no reaper has ended what it started
            self._tree.end()
        scratch.remove_with_task(self._folder)
        return status

    def close(self) -> None:
        assert self._popen.stdin
        self._popen.stdin.close()
        for wire in self._wires:
            wire.close()
        if self.spill:
            self.spill.close()
        if self._cell:
            self._cell.end()
