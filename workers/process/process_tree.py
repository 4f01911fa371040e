"""The agent's handle on one tree of processes: a worker, or a calibration."""

import contextlib
import json
import os
import re
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpugrid import processes
from gpugrid.errors import describe_exit, printable
from gpugrid.workers.agent.event_loop import Loop
from gpugrid.workers.process.channel import Message
from gpugrid.workers.process.sandbox import Sandbox

Cause = Literal["evicted", "crashed", "retired"]
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_SAID = ("started", "ready", "retired", "unfit", "failed", "scores", "wrong")


@dataclass(frozen=True)
class Ending:
    cause: Cause
    detail: str
    latency_s: float | None = None


class Job:
    def __init__(
        self,
        loop: Loop,
        sandbox: Sandbox,
        order: Message,
        variables: dict[str, str],
        ram_bytes: int,
    ) -> None:
        """`order` goes to `gpugrid.workers.worker.main`, which gets `variables` as well."""
        self.pid: int | None = None
        self.said: Message = {}  # by the child, so by anyone's code: never to be trusted
        self._loop, self._ram_bytes = loop, ram_bytes
        self._ordered: tuple[Ending, float] | None = None
        self._report: Message | None = None
        self._gone_at = self._tended_at = time.monotonic()
        scratch = sandbox.new_scratch()
        cgroup = sandbox.new_cgroup(scratch.name, ram_bytes)
        self._oom_kills = _oom_kills()
        self._plan: Message = {
            "command": None,
            "prefix": sandbox.prefix(),
            "scratch": str(scratch),
            "cgroup": cgroup and str(cgroup),
        }
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*sandbox.prefix(), *processes.python("worker.main"), str(scratch)]
            plan = {**self._plan, "command": command, "channel": theirs.fileno()}
            self._keeper, self._to_keeper = loop.spawn(
                [*processes.python("process.supervisor"), json.dumps(plan)],
                self._hear_keeper,
                pass_fds=[theirs.fileno()],
                env=sandbox.environment(scratch) | variables,
            )
        self._family = processes.Family([self._keeper.pid])
        self._to_child = loop.listen(ours, self._hear_child)
        self._to_child.send(**order)

    @property
    def is_ending(self) -> bool:
        return bool(self._ordered or self._report) or self._to_keeper.fileno() < 0

    def end(self, cause: Cause, detail: str, since: float | None = None) -> None:
        """Kill every process now. `since` is when the owner's signal came."""
        if self.is_ending:
            return
        self._ordered = Ending(cause, detail), since or time.monotonic()
        processes.kill_cgroup(self._plan["cgroup"])
        if self.pid and self._keeper.poll() is None:
            processes.kill([self.pid])  # the one with the VRAM, before the search for the others
        self._to_keeper.socket.shutdown(socket.SHUT_WR)
        self._keeper.send_signal(signal.SIGCONT)  # a job of our own user may have stopped it

    def tend(self, now: float) -> Ending | None:
        """Returns how it ended, once nothing of it is left."""
        if self._to_keeper.fileno() < 0:
            return self._finish()
        if self.is_ending:
            self._keeper.send_signal(signal.SIGCONT)
        elif now - self._tended_at >= 1.0:
            self._tended_at = now
            self._to_keeper.send()
            if self._resident_bytes() > self._ram_bytes:
                self.end("crashed", "it used more memory than this machine lends")
        return None

    def _resident_bytes(self) -> int:
        pages = 0
        for pid in self._family.members():
            if fields := processes.read(pid, "statm").split():
                pages += int(fields[1]) - int(fields[2])  # mapped files cost the owner nothing
        return pages * _PAGE_BYTES

    def _finish(self) -> Ending | None:
        if self._report is None:  # the keeper was killed, and the job's processes fell to us
            processes.kill_cgroup(self._plan["cgroup"])
            if self._keeper.poll() is None or self._loop.kill_orphans():
                return None
            self._hear_keeper({"status": -signal.SIGKILL, "reason": None})
            command = [*processes.python("process.supervisor"), json.dumps(self._plan)]
            self._keeper, self._to_keeper = self._loop.spawn(command, self._hear_keeper)
            return None
        if self._to_child.fileno() >= 0:
            with contextlib.suppress(OSError):
                for message in self._to_child.receive() or ():
                    self._hear_child(message)
            self._loop.drop(self._to_child)
        return self._ending(self._report["status"], self._report["reason"])

    def _ending(self, status: int, reason: str | None) -> Ending:
        # With any other status it was dead before our signal came.
        if self._ordered and status == -signal.SIGKILL:
            ending, since = self._ordered
            return Ending(ending.cause, ending.detail, self._gone_at - since)
        if reason and status in (-signal.SIGKILL, -signal.SIGTERM):
            return Ending("evicted", reason)
        if why := self.text("retired") or self.text("unfit"):
            return Ending("retired", why)
        # The scheduler forgives a task a bare SIGKILL, which may be anyone's.
        if status == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            return Ending("crashed", "it ran out of memory")
        return Ending("crashed", self.text("failed") or describe_exit(status))

    def text(self, key: str) -> str:
        return printable(str(self.said.get(key, ""))[:400])

    def _hear_keeper(self, message: Message | None) -> None:
        if message and "pid" in message:
            self.pid = message["pid"]
        elif message:
            self._report, self._gone_at = message, time.monotonic()

    def _hear_child(self, message: Message | None) -> None:
        self.said.update({key: message[key] for key in _SAID if message and key in message})


def _oom_kills() -> int:
    """On the whole machine, cgroups included. A job's score makes it the first victim."""
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)$", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
