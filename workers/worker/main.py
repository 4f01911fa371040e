"""The first process of a job: a Dask worker, or one calibration. The agent's order says which."""

import contextlib
import gc
import os
import resource
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from gpugrid.errors import GridError, JobError
from gpugrid.processes import die_with_parent
from gpugrid.workers.process.channel import Channel, Message, to_parent
from gpugrid.workers.process.cleanup import keep_ledger

if TYPE_CHECKING:
    from gpugrid.pipeline.engine import EngineOptions


def main() -> None:
    die_with_parent()
    with contextlib.closing(to_parent()) as standard_input:
        agent = Channel(standard_input.socket.dup())
    os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)  # the new standard input
    if (order := agent.wait()) is None:
        return
    try:
        _move_in(Path(sys.argv[1]))
        from gpugrid.pipeline.engine import EngineOptions

        options = EngineOptions(order["backend"], order["threads"], order["vram_bytes"])
        if "lease" in order:
            _work(agent, order, options)
        else:
            _calibrate(agent, options)
    except Exception as error:
        agent.send(failed=str(error) if isinstance(error, GridError) else repr(error))
    finally:
        os._exit(1)  # a task's thread may never return; the agent goes by what was said


def _move_in(scratch: Path) -> None:
    scratch.mkdir(mode=0o700)
    os.chdir(scratch)
    keep_ledger(str(scratch))
    # A core dump would put a submitter's data on the lender's disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _calibrate(agent: Channel, options: "EngineOptions") -> None:
    from gpugrid.operations.calibrate import measure
    from gpugrid.pipeline.engine import Engine

    engine = Engine(options)
    try:
        agent.send(scores=asdict(measure(engine)))
    except JobError as error:
        agent.send(wrong=str(error))


def _work(agent: Channel, order: Message, options: "EngineOptions") -> None:
    gc.disable()  # collections take a fifth of the time of these imports, and find nothing
    import asyncio

    from gpugrid.workers.worker.lifecycle import serve

    gc.freeze()
    gc.enable()
    _stand_back(order["threads"])
    _own_up_to_self_kills(agent)
    # Dask logs the arguments of a task that fails. Client.get_worker_logs still has the log.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    agent.send(started=True)
    agent.send(retired=asyncio.new_event_loop().run_until_complete(serve(agent, order, options)))


def _own_up_to_self_kills(agent: Channel) -> None:
    """The scheduler forgives a task a bare SIGKILL, which may be anyone's."""
    kill, worker = os.kill, os.getpid()

    def telling(pid: int, number: int, /) -> None:
        if (pid, number) == (worker, signal.SIGKILL):
            agent.send(failed="a task sent it SIGKILL")
        kill(pid, number)

    os.kill = telling


def _stand_back(threads: int | None) -> None:
    """Take the lowest priority. Linux keeps it for each thread; new ones inherit it."""
    cores = sorted(os.sched_getaffinity(0))[-threads:] if threads else None
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(OSError, psutil.Error):
            os.setpriority(os.PRIO_PROCESS, thread, 19)
            if cores:
                os.sched_setaffinity(thread, cores)
            psutil.Process(thread).ionice(psutil.IOPRIO_CLASS_IDLE)


if __name__ == "__main__":
    main()
