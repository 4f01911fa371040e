"""A map as an operation: batches of inputs go out as tasks, and each input gives one result."""

import contextlib
import heapq
import math
import re
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpugrid.client.executors.base import Executor
from gpugrid.client.operation import Operation, Result, Route, Task
from gpugrid.errors import GridError, InputError, JobError, WorkerCrashed
from gpugrid.operations.map import worker_cache
from gpugrid.operations.map.array_tree import ArrayTree, put_together
from gpugrid.operations.map.batching import MOST_FILES, BatchSizes
from gpugrid.operations.map.broadcast import Broadcast
from gpugrid.operations.map.failure import CallFailure
from gpugrid.operations.map.inputs import InputReader
from gpugrid.operations.map.options import MapPlan
from gpugrid.operations.map.packing import Item, to_input
from gpugrid.operations.map.program import Program
from gpugrid.operations.map.task import Answer, MapTask
from gpugrid.operations.map.task_error import task_error
from gpugrid.operations.map.trace import Trace
from gpugrid.runtime.context import Outcome


@dataclass(frozen=True, kw_only=True)
class _Batch(Task):
    items: list[Item]
    executor: Executor


class Map(Operation[Any]):
    """A user's function over inputs. For a failed one it raises or gives a TaskError."""

    kind, rates = "map", ("duplex_gbps", "single_gflops")
    plan: MapPlan

    def __init__(
        self,
        plan: MapPlan,
        program: Program,
        inputs: Iterable[Any],
        hints: Callable[[Any], Any] | None = None,
        trace: Trace | None = None,
    ) -> None:
        super().__init__()
        self.plan, self._program, self._trace = plan, program, trace
        self._name = uuid.uuid4().hex
        self._inputs = InputReader.of(inputs, hints, lambda: self.wake())
        self._broadcasts: dict[Executor, Broadcast] = {}
        self._sizes = BatchSizes(self._inputs.total)
        self._again: list[tuple[int, Item]] = []  # a heap
        self._last_wanted = math.inf  # the input whose failure will end the job
        self.summary.details.update(failed=0, planning_s=0.0)

    def prepare(self, executor: Executor) -> Broadcast:
        """Raises InputError if the function cannot get to that executor's workers."""
        if executor not in self._broadcasts:
            self._broadcasts[executor] = Broadcast(executor, self._program)
            self._sizes.limits = executor.limits
        return self._broadcasts[executor]

    @property
    def position(self) -> float:
        if self._again:
            return self._again[0][0]
        return self._inputs.position if self._last_wanted == math.inf else math.inf

    def is_starved(self, running: int, workers: int, waiting_bytes: int) -> bool:
        """However large the inputs, each worker has a task, and one more is on its way."""
        return running <= workers and waiting_bytes <= 2 * self._sizes.limits.batch_result_bytes

    def cut(self, executor: Executor) -> Task | Result | None:
        broadcast = self.prepare(executor)
        self._sizes.workers = self._sizes.workers or max(len(executor.vram_bytes()), 1)
        self._inputs.ahead = self._sizes.inputs
        items, inputs = self._next_batch(), []
        for item in items:
            try:
                if not item.failure:
                    inputs.append(to_input(item, self.route is Route.SENT, broadcast.pickler))
            except (InputError, JobError) as error:
                item.failure = CallFailure.of(error)
        if not inputs:
            self._send_again(items[1:])
            return self._result(items[0], items[0].failure) if items else None
        self._send_again([item for item in items if item.failure])
        items = [item for item in items if not item.failure]
        call = MapTask(
            self._name,
            broadcast.for_next_task(),
            inputs,
            self.plan.order,
            stops_on_error=self.plan.errors == "raise",
            most_result_bytes=executor.limits.batch_result_bytes,
            traces=self._trace is not None,
            pickles=broadcast.pickler is not None,
        )
        return _Batch(
            call,
            items[0].index,
            self.route,
            bytes_in=sum(item.size for item in items),
            sent_bytes=sum(map(self._sent_bytes, items)),
            result_bytes=int(len(items) * self._sizes.each_result_bytes),
            tries=1 if len(items) > 1 else 2,  # a batch that crashes is split at once
            require=f"vram > {items[0].too_small[0]}" if items[0].too_small else None,
            items=items,
            executor=executor,
        )

    def _next_batch(self) -> list[Item]:
        limits, items = self._sizes.limits, list[Item]()
        most, read, sent, files = self._sizes.inputs, 0, 0, 0
        while len(items) < most and (item := self._peek()):
            read, files = read + item.size, files + len(item.files)
            sent += self._sent_bytes(item)
            is_large = read > limits.batch_input_bytes or sent > limits.batch_held_bytes
            if items and (is_large or files > MOST_FILES or item.goes_alone or items[0].goes_alone):
                break
            heapq.heappop(self._again) if self._again else self._inputs.pop()
            items.append(item)
        return items

    def _peek(self) -> Item | None:
        if self._again:
            return self._again[0][1]
        return self._inputs.peek() if self._last_wanted == math.inf else None

    def _sent_bytes(self, item: Item) -> int:
        return item.size if self.route is Route.SENT else item.size - item.file_bytes

    def put_back(self, task: Task) -> None:
        assert isinstance(task, _Batch)
        self._send_again(task.items)

    def _send_again(self, items: Iterable[Item]) -> None:
        for item in items:
            if item.index < self._last_wanted:
                heapq.heappush(self._again, (item.index, item))

    def receive(self, task: Task, outcome: Outcome) -> list[Result]:
        assert isinstance(task, _Batch)
        answer: Answer = outcome.value
        self.summary.details["planning_s"] += answer.planning_s
        self._sizes.learn(answer)
        if answer.lacks_program:
            self.prepare(task.executor).was_missed()
        if self._trace:
            self._trace.add(outcome.worker, answer.spans)
        results = []
        for item in task.items:
            value = answer.results.get(item.index)
            if isinstance(value, CallFailure) and value.is_out_of_memory:
                value = self._move_up(item, value, outcome.worker, task.executor)
            if value:
                results.append(self._result(item, value))
            else:
                self._send_again([item])
        return results

    def _move_up(
        self, item: Item, failure: CallFailure, worker: str, executor: Executor
    ) -> CallFailure | None:
        """A call that ran out of memory alone is sent to a larger GPU, if there is one."""
        summary = (
            f"it ran out of memory alone on {worker}, and no larger GPU took it"
            f" ({failure.summary}); split the input, or lend a GPU with more VRAM"
        )
        failure, vram = replace(failure, summary=summary), executor.vram_bytes()
        if worker not in vram or max(vram.values()) <= vram[worker]:
            return failure
        self.summary.retried += 1
        item.too_small = vram[worker], failure
        return None

    def recover(self, task: Task, error: GridError) -> list[Result]:
        assert isinstance(task, _Batch)
        first, *others = task.items
        if not isinstance(error, WorkerCrashed):
            if first.too_small:
                return [self._result(first, first.too_small[1])]
            return super().recover(task, error)
        # In the caller's own process, any code may have broken the context.
        if not (others or task.executor.shares_memory):
            return [self._result(first, CallFailure(re.sub(r"^task \S+", "it", str(error))))]
        self.summary.retried += 1
        for item in task.items:
            item.is_suspect = True
        self.put_back(task)
        return []

    def _result(self, item: Item, value: ArrayTree | CallFailure | None) -> Result:
        if isinstance(value, CallFailure) and self.plan.errors == "raise":
            self._last_wanted = min(self._last_wanted, item.index)
            self._again = sorted(each for each in self._again if each[0] < self._last_wanted)
        held_bytes = value.nbytes if isinstance(value, ArrayTree) else 0
        return Result(item.index, (item.index, item.files, value), 1, item.size, held_bytes)

    def combine(self, values: Iterator[Any]) -> Generator[Any, None, None]:
        with contextlib.closing(self):
            for index, files, value in values:
                yield self._unpack(index, files, value)
        if self._inputs.error:
            raise self._inputs.error

    def _unpack(self, index: int, files: tuple[str, ...], value: ArrayTree | CallFailure) -> Any:
        if isinstance(value, ArrayTree):
            try:
                return put_together(value.frame, [x if x.ndim else x[()] for x in value.arrays])
            except Exception as error:
                value = CallFailure(f"its result does not load here ({error}); return plain values")
        self.summary.details["failed"] += 1
        if self.plan.errors == "raise":
            raise task_error(index, files, value)
        return task_error(index, files, value)

    def close(self) -> None:
        self._inputs.close()
        for executor, broadcast in self._broadcasts.items():
            executor.release(broadcast.program, partial(worker_cache.forget, self._name))
