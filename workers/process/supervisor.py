"""Stands between the agent and one job, so that the job never outlives the agent.

It starts the job and adopts its orphans. When the job's first process ends, or the agent hangs
up, dies or falls silent, it kills whatever is left and sweeps up.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time

from gpugrid import processes
from gpugrid.workers.process.channel import Channel, to_parent
from gpugrid.workers.process.cleanup import sweep

SILENCE_S = 10.0


class Keeper:
    def __init__(self, command: list[str], channel: int, cgroup: str | None) -> None:
        self.status: int | None = None
        self._cgroup = cgroup
        self._signals, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        processes.adopt_orphans()
        self.first = subprocess.Popen(
            command,
            stdin=channel,
            stdout=subprocess.DEVNULL,
            process_group=0,
            preexec_fn=self._enter,
        )
        os.close(channel)

    def _enter(self) -> None:
        if self._cgroup:
            with open(f"{self._cgroup}/cgroup.procs", "w") as members:
                members.write("0")

    def wait(self, agent: Channel) -> str | None:
        """Returns when the job must end: with the reason, unless it ended by itself."""
        heard_at = time.monotonic()
        while self.status is None:
            left_s = max(heard_at + SILENCE_S - time.monotonic(), 0)
            ready = select.select([agent.fileno(), self._signals], [], [], left_s)[0]
            if not ready:
                return "the agent stopped answering"
            if self._signals in ready:
                if set(os.read(self._signals, 4096)) - {signal.SIGCHLD}:
                    return "the agent stopped"
                self._reap()
            elif agent.receive() is None:
                return "the agent stopped"
            else:
                heard_at = time.monotonic()
        return None

    def end(self) -> None:
        """Returns when no process of the job is left."""
        while self._reap():
            processes.kill_cgroup(self._cgroup)
            processes.kill(processes.descendants(os.getpid()))
            if select.select([self._signals], [], [], 0.05)[0]:
                os.read(self._signals, 4096)

    def _reap(self) -> bool:
        """Whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.first.pid:
                    self.first.returncode = self.status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True


def main() -> None:
    plan, agent = json.loads(sys.argv[1]), to_parent()
    if plan["command"]:  # none when it only clears up after a keeper that was killed
        keeper = Keeper(plan["command"], plan["channel"], plan["cgroup"])
        agent.send(pid=keeper.first.pid)
        reason = keeper.wait(agent)
        keeper.end()
        agent.send(status=keeper.status, reason=reason)
    if plan["prefix"]:
        as_job = [
            *plan["prefix"],
            *processes.python("process.cleanup"),
            plan["scratch"],
            "--own-user",
        ]
        subprocess.run(as_job, stdin=subprocess.DEVNULL, check=False)
    else:
        sweep(plan["scratch"])
    if plan["cgroup"]:
        with contextlib.suppress(OSError):
            os.rmdir(plan["cgroup"])
    os._exit(0)


if __name__ == "__main__":
    main()
