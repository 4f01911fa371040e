"""A job's tasks on the grid: each completes once, whatever happens to the workers."""

import asyncio
import contextlib
import getpass
import itertools
import os
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import dask
from distributed import Future as DaskFuture
from distributed import KilledWorker
from distributed.client import FutureCancelledError

from gpugrid.client.executors.remote import BACKENDS, Session, streamline
from gpugrid.client.summary import Summary
from gpugrid.client.watch import Watch
from gpugrid.config import Settings
from gpugrid.data.files import NotVisible
from gpugrid.errors import JobError, WorkerCrashed
from gpugrid.expressions import check_rank, check_require
from gpugrid.protocol.messages import KEY, Backend
from gpugrid.runtime.context import Context, Outcome
from gpugrid.runtime.worker import run_task
from gpugrid.units import MIB

WINDOW_BYTES = 192 * MIB
_TASKS_PER_WORKER = 4
_LEAST_OVERDUE_S = 0.5

# The tasks of in-process workers stay here, and only their keys are pickled.
_lent: dict[str, Callable[[Context], Any]] = {}


@dataclass(frozen=True)
class Placement:
    require: str | None = None
    rank: str | None = None
    wait_s: float | None = None
    backend: Backend | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        if settings.require is not None:
            check_require(settings.require)
        if settings.rank is not None:
            check_rank(settings.rank)
        return cls(settings.require, settings.rank, settings.wait, BACKENDS.get(settings.device))


@dataclass(frozen=True)
class Task:
    """It may run more than once, and even twice at a time."""

    call: Callable[[Context], Any]
    chunks: int
    bytes_in: int
    held_bytes: int = 0  # of its input and result, which travel and wait in memory
    tries: int | None = None  # how many workers it may crash, if fewer than the scheduler allows


@dataclass(eq=False)
class Flight:
    task: Task
    result: Future[Outcome] = field(init=False)
    awaited_since: float | None = None  # when it became the next one in order


@dataclass
class _Run:
    """One of the copies of a task that race for its result."""

    avoid: set[str]
    priority: int
    key: str = ""  # new each time, since a late word about the last one must not end this one


class Job:
    """Use as a context manager: leaving it cancels whatever has not finished."""

    def __init__(
        self,
        session: Session,
        kind: str,
        placement: Placement,
        on_progress: Callable[[int], None] | None = None,
    ) -> None:
        self.session = session = session.successor or session
        self.placement = placement
        self.summary = Summary()
        self.on_progress = on_progress  # gets the bytes done so far
        self._id = uuid.uuid4().hex[:12]
        needs = {"require": placement.require, "rank": placement.rank, "backend": placement.backend}
        self._annotation = {"kind": kind, "job": self._id, "user": _user()}
        self._annotation |= {name: value for name, value in needs.items() if value is not None}
        self._numbers = itertools.count()
        self._flights: set[Flight] = set()
        self._blind: set[str] = set()  # workers that cannot see the job's files
        self._seconds_per_byte = 0.0  # the best seen, the network included
        self._watch = Watch(session, self._id, placement.wait_s, self.summary, self._flights)

    def __enter__(self) -> Self:
        self._watch.check(self._annotation)
        self._watching = self.session.spawn(self._watch.run())
        self.summary.started = time.perf_counter()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.summary.seconds = time.perf_counter() - self.summary.started
        self._watching.cancel()
        for flight in list(self._flights):
            self.cancel(flight)
        if kind is None:
            self.summary.retried += self._watch.lost_runs()

    def ordered(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Any]]:
        """Each task with its result, in order, with a bounded number in flight.

        Raises NotVisible if no worker sees a task's files: go on from that task by value.
        """
        window: deque[Flight] = deque()
        try:
            for task in tasks:
                while window and (window[0].result.done() or not self.has_room(window, task)):
                    yield window[0].task, self.finish(window.popleft())
                window.append(self.start(task))
            while window:
                yield window[0].task, self.finish(window.popleft())
        finally:
            for flight in window:
                self.cancel(flight)

    def has_room(self, window: deque[Flight], task: Task) -> bool:
        held = task.held_bytes + sum(flight.task.held_bytes for flight in window)
        most = _TASKS_PER_WORKER * (1 + self._watch.workers)
        return not window or (len(window) < most and held <= WINDOW_BYTES)

    def start(self, task: Task, is_urgent: bool = False) -> Flight:
        """An urgent task skips the embedded grid's scheduler, once that has met the same needs.

        There is no other worker to choose, and its messages would take milliseconds of the GIL.
        """
        flight = Flight(task)
        self._flights.add(flight)
        if is_urgent and self.session.shortcut and self.placement in self.session.placed:
            flight.result = self.session.shortcut(task.call, lambda: flight not in self._flights)
        else:
            flight.result = self.session.spawn(self._complete(flight))
        return flight

    def finish(self, flight: Flight) -> Any:
        """Wait for the task, count it, and return its result."""
        flight.awaited_since = time.monotonic()
        try:
            outcome = self._watch.wait_for(flight.result)
        finally:
            self.cancel(flight)
        if outcome.error:
            raise outcome.error
        task = flight.task
        self.summary.count(outcome, task.chunks, task.bytes_in)
        if not self.session.in_process:
            self.summary.network_bytes += task.held_bytes
        if self.on_progress:
            self.on_progress(self.summary.bytes_in)
        return outcome.value

    def wait_for(self, event: Future[Any]) -> None:
        """Wait for anything, but no longer than the job can go on."""
        self._watch.wait_for(event)

    def rehearse(self, task: Task) -> None:
        """Run an urgent task that does not count: alone, then as many as may run together."""
        for count in (1, 4) if self.session.shortcut else (1,):
            for flight in [self.start(task, is_urgent=True) for _ in range(count)]:
                self._watch.wait_for(flight.result)
        self._flights.clear()
        self.summary.started = time.perf_counter()

    def cancel(self, flight: Flight) -> None:
        self._flights.discard(flight)
        flight.result.cancel()

    async def _complete(self, flight: Flight) -> Outcome:
        runs: dict[asyncio.Future[Outcome], _Run] = {}

        def launch(avoid: set[str]) -> None:
            run = _Run(avoid, priority=len(runs))
            runs[asyncio.ensure_future(self._run(flight.task, run))] = run

        began = time.monotonic()
        launch(set(self._blind))
        try:
            while True:
                done, _ = await asyncio.wait(runs, timeout=0.1, return_when=asyncio.FIRST_COMPLETED)
                for run in done:
                    outcome, avoided = run.result(), runs.pop(run).avoid
                    if not isinstance(outcome.error, NotVisible):
                        self.session.placed.add(self.placement)
                        self._learn(flight.task, time.monotonic() - began)
                        return outcome
                    self._blind.add(outcome.worker)
                    if not runs:
                        if outcome.worker in avoided:  # so no other worker is there
                            return outcome
                        launch(set(self._blind))
                holders = {self._watch.running.get(run.key) for run in runs.values()}
                spare = self._watch.workers > len(runs) + len(self._blind)
                if spare and None not in holders and self._is_overdue(flight, len(runs)):
                    self.summary.retried += 1
                    launch(self._blind | {name for name in holders if name})
        finally:
            for run in runs:
                run.cancel()

    def _learn(self, task: Task, seconds: float) -> None:
        if task.bytes_in:
            pace = seconds / task.bytes_in
            self._seconds_per_byte = min(self._seconds_per_byte or pace, pace)

    def _is_overdue(self, flight: Flight, runs: int) -> bool:
        """Whether everything behind this task has waited so long that another worker should try."""
        if flight.awaited_since is None or not self._seconds_per_byte:
            return False
        expected_s = self._seconds_per_byte * flight.task.bytes_in
        patience_s = max(_LEAST_OVERDUE_S, 3 * expected_s) * runs**2
        return time.monotonic() - flight.awaited_since > patience_s

    async def _run(self, task: Task, run: _Run) -> Outcome:
        client = self.session.client
        while True:
            while client.status != "running":  # the watch gives up in the end
                await asyncio.sleep(0.1)
            streamline(client.scheduler_comm)  # each reconnection brings a new one
            future = self._submit(task, run)
            # Dask's gathers share one request, so cancelling ours would cancel others'.
            # Releasing the future ends it instead.
            gathering = asyncio.ensure_future(client.gather(future, asynchronous=True))
            gathering.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            try:
                outcome: Outcome = await asyncio.shield(gathering)
                return outcome
            except KilledWorker as error:
                raise WorkerCrashed(str(error)) from None
            except FutureCancelledError as error:
                if error.reason != "scheduler-connection-lost":
                    raise JobError("the job was cancelled at the scheduler") from None
            except OSError:
                if future.status == "error":  # the task's own
                    raise
            finally:
                future.release()
                _lent.pop(run.key, None)
            self.summary.retried += 1
            await asyncio.sleep(0.2)

    def _submit(self, task: Task, run: _Run) -> DaskFuture[Outcome]:
        call = task.call
        run.key = f"gpugrid-{self._annotation['kind']}-{self._id}{next(self._numbers):08x}"
        if self.session.in_process:
            _lent[run.key], call = call, partial(_call_lent, run.key)
        annotation = {**self._annotation, "work": task.bytes_in, "avoid": sorted(run.avoid)}
        annotation["traits"] = {"movable": task.bytes_in > 0}
        if task.tries:
            annotation["tries"] = task.tries
        with dask.annotate(**{KEY: annotation}), _large_graphs(task):
            future: DaskFuture[Outcome] = self.session.client.submit(
                partial(run_task, call), key=run.key, priority=run.priority
            )
        return future


def _call_lent(key: str, context: Context) -> Any:
    if call := _lent.get(key):
        return call(context)
    raise JobError("the job was cancelled")


def _large_graphs(task: Task) -> contextlib.AbstractContextManager[Any]:
    """Data rides in the task on purpose: unlike scattered data, it outlives any worker."""
    if task.held_bytes < 8 * MIB:
        return contextlib.nullcontext()
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"})


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())
