"""Short tasks on gpugrid, Ray, HyperQueue and stock Dask; and many small jobs against one."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import cast

import psutil

from benchmarks.peers.work import WARMING_TASKS
from gpugrid.bench.local_pool import LocalPool, scratch_pool, wait_for
from gpugrid.bench.network import Network
from gpugrid.bench.report import Figure
from gpugrid.client.jobs.handle import Job
from gpugrid.errors import JobError
from gpugrid.grid import Grid
from gpugrid.units import MIB

_ROOT = Path(__file__).parents[1]
_CORES = len(os.sched_getaffinity(0))
_SLOTS = _CORES, 2 * _CORES  # each side has the better of its times
_USERS, _TASKS_PER_JOB = 5, 10
_ROUNDS = 3  # of the small jobs, in turn with the one large job
_SETTLING_S = 2.0  # the head returns free memory once a second


def programs(command: list[str], count: int, python: Path) -> Iterator[Figure | str]:
    """From submit until every result is on the head's disk."""
    ours_s = min(_programs_s(command, count, slots) for slots in _SLOTS)
    case = f"{count:,} tasks of `{' '.join([Path(command[0]).name, *command[1:]])}`"
    peers = ("Ray", python, 1.0), ("HyperQueue", python, 1.5), ("Dask", Path(sys.executable), 1.0)
    for name, interpreter, at_most in peers:
        yield _beside(case, ours_s, name, interpreter, count, command, at_most)


def _programs_s(command: list[str], count: int, desks: int) -> float:
    with _pool(desks) as pool, Grid(pool.address) as grid:
        _wait([_submit(grid, command, WARMING_TASKS * desks)])
        began = time.perf_counter()
        _wait([job := _submit(grid, command, count)])
        seconds = time.perf_counter() - began
        rows = [(row.task, row.exit_status) for row in job.results()]
    if rows != [(number, 0) for number in range(count)]:
        raise JobError("gpugrid's results are wrong")
    return seconds


def calls(count: int, python: Path) -> Iterator[Figure | str]:
    def square(number: int) -> int:
        return number * number

    with _pool() as pool, Grid(pool.address) as grid:
        list(grid.map(square, range(WARMING_TASKS)))
        began, results = time.perf_counter(), list(grid.map(square, range(count)))
        ours_s = time.perf_counter() - began
    if results != [number * number for number in range(count)]:
        raise JobError("gpugrid's results are wrong")
    for name, interpreter in ("Ray", python), ("Dask", Path(sys.executable)):
        yield _beside(f"a map of {count:,} small calls", ours_s, name, interpreter, count, [], 1.0)


def small_jobs(count: int) -> Iterator[Figure]:
    """The users have certificates. The jobs come while the desks are at work, or as they run."""
    with _pool(tls_host="127.0.0.1") as pool, contextlib.ExitStack() as stack:
        files = [pool.member(f"user{number}") for number in range(_USERS)]
        grids = [stack.enter_context(Grid(pool.address, config_file=file)) for file in files]
        head, gate = psutil.Process(pool.scheduler.pid), pool.folder / "gate"

        def per_s(jobs: int, each: int, is_queued: bool) -> float:
            gate.touch()
            waiting = ["sh", "-c", f"while test -e {gate}; do sleep 0.05; done"]
            made = [_submit(grids[0], waiting, _CORES)] if is_queued else []
            wait_for(lambda: all(job.info()["tasks"]["running"] == _CORES for job in made))
            began = time.perf_counter()
            made += [_submit(grids[n % _USERS], ["true"], each) for n in range(jobs)]
            began = time.perf_counter() if is_queued else began
            gate.unlink()
            _wait(made[::-1])
            rate = jobs * each / (time.perf_counter() - began)
            for job in made:
                job.remove()
            return rate

        per_s(4 * _USERS, _TASKS_PER_JOB, True)
        cases = (
            (1, count * _TASKS_PER_JOB, True),
            (count, _TASKS_PER_JOB, True),
            (count, _TASKS_PER_JOB, False),
        )
        before = head.memory_info().rss / MIB
        rounds = [[per_s(*each) for each in cases] for _ in range(_ROUNDS)]
        as_one, queued, coming = map(statistics.median, zip(*rounds, strict=True))
        time.sleep(_SETTLING_S)
        after = head.memory_info().rss / MIB
    case = f"{count} queued jobs of five users"
    yield Figure(case, queued, "/s", "the same as one job", as_one, at_least=0.8)
    yield Figure("  with their submitting", coming, "/s", "the same as one job", as_one, 0.8)
    yield Figure("  the head, once all are removed", after, "MiB", "before", before, at_most=1.1)


@contextlib.contextmanager
def _pool(desks: int = _CORES, tls_host: str | None = None) -> Iterator[LocalPool]:
    """Those desks, and an empty current folder."""
    with scratch_pool(tls_host=tls_host) as pool:
        for number in range(desks):
            (pool.add_member_agent if tls_host else pool.add_agent)(f"desk{number}")
        (project := pool.folder / "project").mkdir()
        with contextlib.chdir(project):
            yield pool


def _submit(grid: Grid, command: Sequence[str], count: int) -> Job:
    return cast(Callable[..., Job], grid.run)(command, array=count)


def _wait(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.wait() != "done":
            raise JobError(f"a job failed: {job.info()['tasks']}; {job.logs()[-300:]}")


def _beside(
    case: str, ours_s: float, peer: str, python: Path, count: int, command: list[str], most: float
) -> Figure | str:
    if subprocess.run([python, "-c", f"import {peer.lower()}"], capture_output=True).returncode:
        return f"{case}: {ours_s:.3g} s; {python} has no {peer} to compare"
    theirs_s = min(_peer_s(peer, python, slots, count, command) for slots in _SLOTS)
    return Figure(case, ours_s, "s", peer, theirs_s, at_most=most)


def _peer_s(peer: str, python: Path, slots: int, count: int, command: list[str]) -> float:
    """On a host that reaches no other."""
    with Network([peer], 1e9, 0) as network, network.on(peer), tempfile.TemporaryDirectory() as cwd:
        done = subprocess.run(
            [python, "-m", f"benchmarks.peers.on_{peer.lower()}", str(slots), str(count), *command],
            capture_output=True,
            text=True,
            cwd=cwd,
            env=os.environ | {"PYTHONPATH": str(_ROOT)},
            start_new_session=True,
        )
    if done.returncode:
        raise JobError(f"{peer} failed: {done.stderr.strip()[-1000:]}")
    return float(done.stdout.split()[-1])
