"""Cuts a map's inputs into tasks, sends again what did not run, and puts the results in order."""

import contextlib
import heapq
import re
import uuid
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from gpugrid.client.job import Flight, Job, Placement, Task
from gpugrid.data.files import NotVisible
from gpugrid.errors import InputError, JobError, WorkerCrashed
from gpugrid.operations.map import worker_cache as residence
from gpugrid.operations.map.array_tree import Parcel, put_together
from gpugrid.operations.map.batching import MOST_FILES, Sizes
from gpugrid.operations.map.broadcast import Courier
from gpugrid.operations.map.failure import Failure
from gpugrid.operations.map.inputs import Intake
from gpugrid.operations.map.options import MapOptions
from gpugrid.operations.map.packing import Item, to_input
from gpugrid.operations.map.program import Program
from gpugrid.operations.map.task import Answer, MapTask
from gpugrid.operations.map.task_error import task_error
from gpugrid.operations.map.trace import Trace
from gpugrid.runtime.context import Outcome

_MOST_WAITING = 2048  # results that wait for an earlier one
_LARGER_GPU_WAIT_S = 60.0


@dataclass
class _Batch:
    items: list[Item]
    job: Job
    flight: Flight


class MapRun:
    def __init__(
        self,
        job: Job,
        program: Program,
        inputs: Iterable[Any],
        options: MapOptions,
    ) -> None:
        self._job, self._program, self._options = job, program, options
        self._name = uuid.uuid4().hex
        self._courier = Courier(job.session, program)
        self._intake = Intake.of(inputs, options.hints)
        self._stack = contextlib.ExitStack()
        self._window: deque[_Batch] = deque()
        self._again: list[tuple[int, Item]] = []  # a heap
        self._settled: dict[int, tuple[Parcel | Failure, tuple[str, ...]]] = {}
        self._settled_bytes = self._next = 0
        self._last_wanted = float("inf")  # the input whose failure will end the run
        self._by_value = False
        self._is_starved = False  # there is room for a task, but the next input is not there yet

    def results(self, trace: Trace | None) -> Generator[Any, None, None]:
        """For a failed input a TaskError is raised or given, as the options say."""
        self._trace = trace
        with self._stack:
            self._stack.callback(residence.forget, self._name)
            self._stack.callback(lambda: self._courier.close())
            self._stack.callback(self._intake.close)
            self._stack.enter_context(self._job)
            self._job.summary.details.update(failed=0, planning_s=0.0)
            is_embedded = self._job.session.backend is not None
            self._sizes = Sizes(self._devices(), is_embedded, self._intake.total)
            while True:
                self._fill()
                if self._next in self._settled:
                    while self._next in self._settled:
                        yield self._deliver()
                elif self._window or not self._intake.has_ended:
                    self._advance()
                else:
                    break
        if self._intake.error:
            raise self._intake.error

    def _deliver(self) -> Any:
        index, self._next = self._next, self._next + 1
        result, files = self._settled.pop(index)
        if isinstance(result, Parcel):
            self._settled_bytes -= result.nbytes
            try:
                return put_together(result.frame, [x if x.ndim else x[()] for x in result.arrays])
            except Exception as error:
                result = Failure(f"its result does not load here ({error}); return plain values")
        self._job.summary.details["failed"] += 1
        if self._options.errors == "raise":
            raise task_error(index, files, result)
        return task_error(index, files, result)

    def _fill(self) -> None:
        self._is_starved = False
        self._intake.ahead = self._sizes.inputs
        while self._has_room() and (items := self._cut()):
            if task := self._task(items):
                self._window.append(_Batch(items, self._job, self._job.start(task)))

    def _has_room(self) -> bool:
        """However large the inputs, each worker has a task, and one more is on its way."""
        if len(self._window) <= self._sizes.workers:
            return True
        flights = deque(batch.flight for batch in self._window)
        return self._job.has_room(flights, flights[-1].task)

    def _cut(self) -> list[Item]:
        sizes, items = self._sizes, list[Item]()
        most, read, sent, files = sizes.inputs, 0, 0, 0
        while len(items) < most and (item := self._peek()):
            read, files = read + item.size, files + len(item.files)
            sent += self._sent_bytes(item)
            is_full = read > sizes.read_bytes or sent > sizes.sent_bytes or files > MOST_FILES
            if items and (is_full or item.is_suspect):
                break
            heapq.heappop(self._again) if self._again else self._intake.pop()
            items.append(item)
            if item.is_suspect:
                break
        return items

    def _peek(self) -> Item | None:
        while self._again and self._again[0][0] > self._last_wanted:
            heapq.heappop(self._again)
        if self._again:
            return self._again[0][1]
        is_held_up = (
            len(self._settled) > _MOST_WAITING or self._settled_bytes > 2 * self._sizes.result_bytes
        )
        if is_held_up or self._last_wanted < float("inf"):
            return None
        item = self._intake.peek()
        self._is_starved = not (item or self._intake.has_ended)
        return item

    def _sent_bytes(self, item: Item) -> int:
        return item.size if self._by_value else item.size - item.file_bytes

    def _task(self, items: list[Item]) -> Task | None:
        """Those that cannot be sent are settled, and taken out of `items`."""
        inputs, pickler = [], self._courier.pickler
        for item in items:
            try:
                if not item.failure:
                    inputs.append(to_input(item, self._by_value, pickler))
            except (InputError, JobError) as error:
                item.failure = Failure.of(error)
            if item.failure:
                self._settle(item, item.failure)
        items[:] = [item for item in items if not item.failure]
        if not items:
            return None
        call = MapTask(
            self._name,
            self._courier.for_next_task(),
            inputs,
            self._options.order,
            stops_on_error=self._options.errors == "raise",
            most_result_bytes=self._sizes.result_bytes,
            traces=self._trace is not None,
            seals=pickler is not None,
        )
        held = sum(map(self._sent_bytes, items)) + int(len(items) * self._sizes.each_result_bytes)
        # A batch that crashes is split at once; one input gets a second chance.
        tries = 1 if len(items) > 1 else 2
        return Task(call, len(items), sum(item.size for item in items), held, tries)

    def _advance(self) -> None:
        """Wait for the oldest task, or for an input that another task could start on."""
        if self._is_starved:
            either: Future[None] = Future()

            def wake(_: object) -> None:
                with contextlib.suppress(Exception):  # the other came first
                    either.set_result(None)

            self._intake.arrival().add_done_callback(wake)
            if self._window:
                self._window[0].flight.result.add_done_callback(wake)
            self._job.wait_for(either)
            if not (self._window and self._window[0].flight.result.done()):
                return
        if self._window:
            self._finish(self._window.popleft())

    def _finish(self, batch: _Batch) -> None:
        try:
            outcome = self._outcome(batch)
        except NotVisible:
            self._by_value = True
            self._send_again(batch.items)
        except WorkerCrashed as error:
            self._crashed(batch, error)
        else:
            results = outcome.value.results
            self._send_again([item for item in batch.items if item.index not in results])
            for item in batch.items:
                if isinstance(result := results.get(item.index), Failure):
                    result = self._on_larger_gpu(item, result, outcome.worker)
                if result:
                    self._settle(item, result)

    def _outcome(self, batch: _Batch) -> Outcome:
        job, flight = batch.job, batch.flight
        job.finish(flight)
        outcome = flight.result.result()
        answer: Answer = outcome.value
        # The job has counted the whole batch.
        left = [item for item in batch.items if item.index not in answer.results]
        job.summary.count(replace(outcome, seconds=0.0), -len(left), -sum(x.size for x in left))
        job.summary.workers = +job.summary.workers
        job.summary.details["planning_s"] += answer.planning_s
        sizes = [result.nbytes for result in answer.results.values() if isinstance(result, Parcel)]
        self._sizes.learn(answer, sum(sizes))
        if answer.lacks_program:
            self._courier.was_missed()
        if self._trace:
            self._trace.add(outcome.worker, answer.spans)
        return outcome

    def _settle(self, item: Item, result: Parcel | Failure) -> None:
        self._settled[item.index] = result, item.files
        if isinstance(result, Parcel):
            self._settled_bytes += result.nbytes
        elif self._options.errors == "raise":
            self._last_wanted = min(self._last_wanted, item.index)

    def _send_again(self, items: list[Item]) -> None:
        for item in items:
            heapq.heappush(self._again, (item.index, item))

    def _crashed(self, batch: _Batch, error: WorkerCrashed) -> None:
        successor = batch.job.session.successor
        if successor and batch.job is self._job:
            self._courier = Courier(successor, self._program)
            self._job = self._stack.enter_context(self._side_job(self._job.placement))
        # In the caller's own process, any code may have broken the context.
        if len(batch.items) == 1 and not successor:
            self._settle(batch.items[0], Failure(re.sub(r"^task \S+", "it", str(error))))
            return
        self._job.summary.retried += 1
        for item in batch.items:
            item.is_suspect = True
        self._send_again(batch.items)

    def _on_larger_gpu(self, item: Item, failure: Failure, worker: str) -> Parcel | Failure:
        """A call that ran out of memory with the device to itself moves up, as far as it can."""
        result: Parcel | Failure = failure
        placement = self._job.placement
        while isinstance(result, Failure) and result.is_out_of_memory:
            vram = {device["worker"]: device["vram_bytes"] for device in self._devices()}
            if worker not in vram or max(vram.values()) <= vram[worker]:
                break
            need = f"vram > {vram[worker]}"
            require = f"({placement.require}) and {need}" if placement.require else need
            wait_s = _LARGER_GPU_WAIT_S if placement.wait_s is None else placement.wait_s
            self._job.summary.retried += 1
            try:
                with self._side_job(replace(placement, require=require, wait_s=wait_s)) as job:
                    outcome = self._alone(job, item)
            except JobError:
                break
            self._job.summary.count(replace(outcome, worker=worker, seconds=0.0), -1, -item.size)
            result, worker = outcome.value.results[item.index], outcome.worker
        if isinstance(result, Failure) and result.is_out_of_memory:
            summary = (
                f"it ran out of memory alone on {worker}, and no larger GPU took it"
                f" ({result.summary}); split the input, or lend a GPU with more VRAM"
            )
            return replace(result, summary=summary)
        return result

    def _alone(self, job: Job, item: Item) -> Outcome:
        while task := self._task([item]):
            try:
                outcome = self._outcome(_Batch([item], job, job.start(task)))
            except NotVisible:
                self._by_value = True
            else:
                if outcome.value.results:
                    return outcome
        raise JobError("the input cannot be sent")

    @contextlib.contextmanager
    def _side_job(self, placement: Placement) -> Iterator[Job]:
        with Job(self._job.session, "map", placement, self._job.on_progress) as job:
            job.summary = self._job.summary
            yield job

    def _devices(self) -> list[dict[str, Any]]:
        """Those that may come to work for this job."""
        session, backend = self._job.session, self._job.placement.backend
        try:
            status = session.spawn(session.ask("gpugrid_status")).result()
            if status is None:  # a scheduler without the plugin
                return [{"worker": at, "vram_bytes": 0} for at in session.client.nthreads()]
        except OSError:  # the job will say so
            return []
        return [
            device
            for device in status["devices"]
            if device["state"] != "offline" and backend in (None, device["backend"])
        ]
