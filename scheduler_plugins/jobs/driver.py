"""Feeds Dask the tasks of detached jobs, a window at a time. It loads none of their payloads."""

import asyncio
import contextlib
import itertools
import logging
import queue
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from distributed import SchedulerPlugin
from msgspec import msgpack
from msgspec.structs import replace

from gpugrid.data.frames import dumps
from gpugrid.data.transfer.home import Home, Shipment
from gpugrid.errors import GridError
from gpugrid.jobs.ledger import Ledger, Lost, Placed
from gpugrid.platform import processes
from gpugrid.protocol.jobs import Finish, JobSpec, Payload, TaskRanges
from gpugrid.protocol.messages import KEY, to_wire
from gpugrid.protocol.resources import MOST_ON_A_CARD
from gpugrid.protocol.roles import Peer
from gpugrid.protocol.tasks import Lender, ProcessKey
from gpugrid.runtime.dask_task import run_detached
from gpugrid.runtime.detached import DetachedCall
from gpugrid.runtime.worker import TASK_THREADS
from gpugrid.scheduler_plugins.dask_compat import own_tasks
from gpugrid.scheduler_plugins.jobs.access import Access
from gpugrid.scheduler_plugins.jobs.attempts import DetachedTask
from gpugrid.scheduler_plugins.jobs.stages import Answer, Stages
from gpugrid.scheduler_plugins.jobs.store import JobStore, StoredJob
from gpugrid.scheduler_plugins.placement.matching import needs_of
from gpugrid.scheduler_plugins.placement.model import ReadyTask
from gpugrid.scheduler_plugins.plugin import PlacementPlugin

logger = logging.getLogger("gpugrid.scheduler")

_TASKS_PER_WORKER = 4
_REVIEW_S = 1.0
_TURN_S = 0.25  # after which a worker starts no further task without being placed again
_PULSES_PER_S = 150  # from the whole pool, until each task sends one in four seconds
_MOST_MOVED = 1000  # tasks of one job that may wait for a larger lender while the others go on


@dataclass
class _Window:
    """The tasks of one job that Dask has."""

    spec: JobSpec
    ledger: Ledger
    keys: dict[int, str] = field(default_factory=dict)  # by number
    next_number: int = 0  # every waiting task before it is in the window
    rounds: int = 0  # of --verify, after each of which tasks that were done wait again
    is_short: bool = False  # it would have more, if fewer jobs were under way


class JobDriver(SchedulerPlugin):
    """Runs the store's unfinished jobs. Its own thread does all that waits for the disk."""

    name = f"{KEY}-jobs"

    def __init__(
        self, store: JobStore, placement: PlacementPlugin, home: Home, answer: Answer
    ) -> None:
        self.store, self._home = store, home
        self.access = Access(store)
        self.stages = Stages(store, answer, self.update)
        self._scheduler, self._pool = placement.scheduler, placement.pool
        self._wake = placement.wake
        self._loop = asyncio.get_running_loop()
        self._windows: dict[int, _Window] = {}
        self._tasks: dict[str, tuple[DetachedTask, Shipment]] = {}  # by key
        self._extra_threads = 0  # that CPU workers have beyond TASK_THREADS each
        self._serials = itertools.count(secrets.randbits(32) << 32)
        self._chores: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="gpugrid-jobs", daemon=True)
        self.paused: dict[int, str] = {}  # why a job's tasks are not being started
        self._pool.on_eviction = self._evicted
        self._scheduler.add_plugin(self)

    async def start(self, scheduler: Any) -> None:
        self._thread.start()

    async def before_close(self) -> None:
        self._chores.put(None)
        if self._thread.is_alive():
            await asyncio.to_thread(self._thread.join)
        self.store.close()

    def update(self, job: int) -> None:
        """Follow a change in the store: start the job's tasks, or withdraw them. For any thread."""
        with self.store.lock:
            stored = self.store.jobs.get(job)
            if stored and stored.annotation and not stored.ended:
                self._feed(stored)
            elif window := self._windows.pop(job, None):
                self.paused.pop(job, None)
                self._give(job, window, [], is_short=False)
                self._withdraw(list(window.keys.values()))
                self._chores.put(self.stages.advance)

    def rewind(self, job: int) -> None:
        """After a change by its user: look again for waiting tasks, from the first on."""
        with self.store.lock:
            stored = self.store.jobs.get(job)
            if (window := self._windows.get(job)) and stored and stored.annotation:
                window.spec, priority = self.store.spec(job), stored.annotation.priority
                self._loop.call_soon_threadsafe(self._set_priority, job, priority)
                window.ledger.unfit, window.ledger.left = frozenset(), ""
                self._start_over(window)
            self.update(job)

    def _start_over(self, window: _Window) -> None:
        window.next_number = 0
        for key in window.keys.values():  # Dask may still have one that has just ended
            self._tasks[key][0].runs_again = True

    def running(self, job: int) -> dict[int, DetachedTask]:
        """The job's tasks that a worker has taken up, by number."""
        with self.store.lock:
            keys = window.keys if (window := self._windows.get(job)) else {}
            tasks = (self._tasks[keys[number]][0] for number in sorted(keys))
            return {task.number: task for task in tasks if task.is_running()}

    def given_to(self, owner: Peer) -> dict[str, int]:
        """The job of each task that is on one of that owner's workers, by the task's box."""
        workers = (
            each for each in self._pool.workers.copy().values() if each.device.owner == owner
        )
        entries = filter(None, (self._tasks.get(task.key) for x in workers for task in x.held[:]))
        return {shipment.reference.key: task.job for task, shipment in entries}

    def drop(self, job: int, tasks: TaskRanges) -> None:
        """Take these back from Dask, and end those that run. The caller has the store's lock."""
        if window := self._windows.get(job):
            self._take_back(window, (n for n in window.keys for a, b in tasks if a <= n <= b))

    def _take_back(self, window: _Window, numbers: Iterable[int]) -> None:
        chosen = set(numbers)
        self._withdraw([window.keys.pop(number) for number in chosen])
        window.next_number = min([window.next_number, *chosen])

    def _set_priority(self, job: int, priority: int) -> None:
        self._pool.dispatcher.queues.priorities[str(job)] = priority

    def reserve(self, id: int) -> None:
        self._chores.put(partial(self.store.reserve, id))

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if not (entry := self._tasks.get(key)):
            return
        task = entry[0]
        if finish == "processing":
            if worker := self._pool.tasks[key].worker:
                device = worker.device
                task.is_abroad = device.report.os != task.home_system
                task.moved(Placed(device.name, device.owner_name), device.report.backend)
            if (window := self._windows.get(task.job)) and window.is_short:
                self._chores.put(partial(self.update, task.job))
        elif finish == "erred":  # as when it has crashed its workers
            error = own_tasks.error_text(self._scheduler, key)
            self._chores.put(partial(self._ended, key, error))
        elif finish in ("memory", "forgotten") or not task.may_start_again():
            self._chores.put(partial(self._ended, key, None))
        elif start == "processing":
            task.moved(Lost())

    def _lenders(self, job: int, worker: str) -> list[Lender]:
        """For a thread that does not hold the store's lock."""

        async def on_loop() -> list[Lender]:
            annotation = self.store.job(job).annotation
            return self._pool.lenders(needs_of(annotation, "", None), worker) if annotation else []

        return asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result()

    def _evicted(self, ready: ReadyTask, ran_s: float, lost_s: float, hint: str | None) -> None:
        def record(job: int, number: int) -> None:
            longer = "UPDATE tasks SET seconds = seconds + ? WHERE job = ? AND number = ?"
            with self.store.transaction(flush=False):
                self.store.query(longer, ran_s, job, number)
                self.store.add(job, evictions=1, lost_s=lost_s)
                if hint:
                    self.store.update(job, hint=hint)

        if (entry := self._tasks.get(ready.key)) and entry[0].is_open:
            self._chores.put(partial(record, entry[0].job, entry[0].number))

    def _work(self) -> None:
        review_at, job_count = 0.0, 0
        while True:
            if time.monotonic() >= review_at:
                review_at = time.monotonic() + _REVIEW_S
                workers = self._pool.workers.copy().values()
                self._extra_threads = sum(max(w.threads - TASK_THREADS, 0) for w in workers)
                set_aside: dict[str, dict[str, int]] = {}
                for job in self.store.jobs.copy().values():
                    self._try(partial(self._review, job))
                    for owner in job.verification.set_aside if job.verification else ():
                        set_aside.setdefault(owner, {})[job.user] = job.id
                self._loop.call_soon_threadsafe(self._pool.roster.set_aside, set_aside)
                self._try(self._end_overdue)
                self._try(self.stages.advance)
                earlier_count, job_count = job_count, len(self.store.jobs)
                if job_count < earlier_count and sys.platform == "linux":
                    processes.return_free_memory()
            with contextlib.suppress(queue.Empty):
                if not (chore := self._chores.get(timeout=_REVIEW_S)):
                    return
                self._try(chore)

    def _try(self, chore: Callable[[], object]) -> None:
        """After a failure, a later review takes up whatever is left."""
        try:
            chore()
        except GridError:  # the store's troubles are told to whoever asks about a job
            pass
        except Exception:
            logger.exception("a detached job could not be driven")

    def _review(self, job: StoredJob) -> None:
        if (expires_at := self.store.expires_at(job)) and expires_at < time.time():
            with self.store.lock:
                # One that has failed may be retried, and needs this one then.
                is_needed = any(each.ended != "done" for each in self.store.later_jobs(job.id))
                if self.store.jobs.get(job.id) is job and not is_needed:
                    self.store.even_if_full(partial(self.store.remove, job.id))
        elif not job.ended or job.id in self._windows:
            self.update(job.id)

    def _end_overdue(self) -> None:
        with self.store.lock:
            now = time.monotonic()
            for key in [key for key, (x, _) in self._tasks.items() if now > x.live.overdue_at]:
                if key in self._tasks and (task := self._tasks[key][0]).is_running():
                    self._ended(key, task.live.overdue_problem, now - task.live.began_at)

    def _ended(self, key: str, error: str | None, seconds: float = 0.0) -> None:
        """A task that has no result and no error runs again."""
        with self.store.lock:
            if not (entry := self._tasks.get(key)):
                return
            task, window = entry[0], self._windows[entry[0].job]
            try:
                if error and task.is_wanted():
                    task.finish(Finish(None, error, seconds))
            finally:
                del window.keys[task.number]
                self._withdraw([key])
                if task.runs_again:
                    window.next_number = min(window.next_number, task.number)
            self.update(task.job)

    def _feed(self, job: StoredJob) -> None:
        store = self.store
        if not (window := self._windows.get(job.id)):
            spec = store.spec(job.id)
            window = self._windows[job.id] = _Window(spec, Ledger(spec.retries, spec.max_fails))
        if job.verification and window.rounds != job.verification.rounds:
            window.rounds = job.verification.rounds
            self._start_over(window)
        if job.held:
            self._take_back(window, window.keys.keys() - self.running(job.id).keys())
        share, most = (0, 0) if job.held else self._size(window)
        tasks = self._fill(job, window, share - len(window.keys))
        has_more = window.next_number < job.count and job.id not in self.paused
        self._give(job.id, window, tasks, is_short=has_more and share < most)

    def _size(self, window: _Window) -> tuple[int, int]:
        """How many tasks it is to have; and how many it would have, as the only job.

        The jobs share one window's worth. Beyond that each has as many waiting as are placed.
        """
        most = _TASKS_PER_WORKER * len(self._pool.workers) + self._extra_threads + 2
        if window.spec.annotation.traits.resources.shares("cuda"):
            most += MOST_ON_A_CARD * len(self._pool.workers)
        placed = sum(self._tasks[key][0].is_placed for key in window.keys.values())
        share = min(max(most // len(self._windows), 2 * placed, 1), most)
        moved = min(sum(bool(window.ledger[each].demands) for each in window.keys), _MOST_MOVED)
        most = min(most + moved, window.spec.max_running or most + moved)
        return min(share + moved, most), most

    def _fill(self, job: StoredJob, window: _Window, room: int) -> list[own_tasks.OwnTask]:
        if room <= 0 or window.next_number == job.count:
            return []
        if shortage := self.store.shortage(job.user):
            self.store.make_room(job.user)
            self.paused[job.id] = shortage
            return []
        self.paused.pop(job.id, None)
        tasks: list[own_tasks.OwnTask] = []
        while len(tasks) < room and window.next_number < job.count:
            rows = self._waiting(job.id, window, room - len(tasks))
            window.next_number = rows[-1][0] + 1 if rows else job.count
            tasks += [self._ship(job, window, *r[:4]) for r in rows if r[0] not in window.keys]
        return tasks

    def _give(
        self, job: int, window: _Window, tasks: list[own_tasks.OwnTask], is_short: bool
    ) -> None:
        def on_loop() -> None:
            if tasks:
                own_tasks.submit(self._scheduler, tasks)
            self._pool.dispatcher.queues.note_fed(str(job), has_more=is_short)
            self._wake()

        if tasks or is_short != window.is_short:
            window.is_short = is_short
            self._loop.call_soon_threadsafe(on_loop)

    def _next_number(self, key: str) -> int | None:
        """A trip through Dask costs more than a very short task, so a worker may run several."""
        task = self._tasks[key][0]
        job, window = self.store.job(task.job), self._windows[task.job]
        if job.ended or job.held or task.runs_again or time.monotonic() - task.sent_at > _TURN_S:
            return None
        if job.verification and job.verification.rounds:  # the next may be barred to this owner
            return None
        for number, revision in self._unsent(job.id, window):
            is_alike = revision == task.revision and not window.ledger[number].demands
            if is_alike and not self.store.shortage(job.user):
                self._withdraw([window.keys[number]] if number in window.keys else [])
                window.keys[number] = window.keys.pop(task.number)
                window.next_number = max(window.next_number, number + 1)
                self._loop.call_soon_threadsafe(self._pool.went_on, key, time.monotonic())
                return number
        return None

    def _unsent(self, job: int, window: _Window) -> list[tuple[int, int]]:
        """The number and revision of the next task that Dask lacks; or else of one that it has."""
        if rows := self._waiting(job, window, 1):
            return [
                (number, revision) for number, *_, revision in rows if number not in window.keys
            ]
        tasks = (self._tasks[key][0] for key in window.keys.values())
        return sorted((task.number, task.revision) for task in tasks if not task.sent_at)[:1]

    def _waiting(self, job: int, window: _Window, count: int) -> list[Any]:
        query = """SELECT number, work, item, reads, revision FROM tasks INDEXED BY tasks_by_state
            LEFT JOIN items USING (job, number)
            WHERE job = ? AND state = 'waiting' AND number >= ? ORDER BY number LIMIT ?"""
        return self.store.query(query, job, window.next_number, count)

    def _ship(
        self,
        job: StoredJob,
        window: _Window,
        number: int,
        work: int | None,
        item: bytes | None,
        reads: bytes | None,
    ) -> own_tasks.OwnTask:
        spec, task = window.spec, DetachedTask(self.store, job.id, window.ledger, number)
        payload = msgpack.decode(item, type=Payload) if item else None
        revision = spec.revisions[task.revision]
        call = DetachedCall(
            spec.version, spec.operation, number, revision.arguments, payload, job.shown
        )
        shipment = self._home.ship(dumps(call), task.receive)
        key = f"{KEY}-{spec.annotation.kind}-{next(self._serials):016x}"
        if not item:
            task.next_number = partial(self._next_number, key)
        task.home_system = spec.system
        task.pulse_s = lambda: min(max(len(self._pool.workers) / _PULSES_PER_S, 1.0), 4.0)
        task.lenders = partial(self._lenders, job.id)
        task.may_use = partial(self.access.may_use, job.id)
        task.on_save = lambda: self._pool.saved(key, time.monotonic())
        window.keys[number], self._tasks[key] = key, (task, shipment)
        annotation = to_wire(job.annotation) | {"work": work or 0, "expect_s": spec.expect_s}
        annotation |= {"reads": msgpack.decode(reads)} if reads else {}
        annotation["demands"] = to_wire(window.ledger.demands(number))
        annotation |= {"require": revision.require, "unsuited": revision.unsuited}
        del annotation["version"]  # a stored job outlives the protocol that it came by
        process = revision.process and _owned(revision.process, job, spec)
        arguments = shipment.reference, process, spec.annotation.is_confined
        return own_tasks.OwnTask(key, run_detached, arguments, annotation)

    def _withdraw(self, keys: list[str]) -> None:
        for key in keys:
            task, shipment = self._tasks.pop(key)
            task.close()
            shipment.close()
        if keys:
            self._loop.call_soon_threadsafe(own_tasks.release, self._scheduler, keys)


def _owned(process: ProcessKey, job: StoredJob, spec: JobSpec) -> ProcessKey:
    """A user's jobs share a process that only starts programs, or that runs the same routine.

    A function finds the results of --after in its process's folder, so that one is the job's own.
    """
    if process.runs_programs or (process.routine and not job.after):
        asked_bytes = spec.annotation.traits.resources.ram_bytes
        return replace(process, owner=f"user-{job.user} {asked_bytes}")
    return replace(process, owner=f"job-{job.id}")
