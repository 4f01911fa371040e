"""One Dask task of a map: a batch of inputs for a user's function."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from gpugrid.data import recycling
from gpugrid.operations.map.array_tree import ArrayTree
from gpugrid.operations.map.batch_runner import BatchRules, BatchRunner, FunctionCall, TraceSpan
from gpugrid.operations.map.failure import CallFailure
from gpugrid.operations.map.planning import Hint, Planner
from gpugrid.operations.map.routine import LoadedRoutine, Routine, ShippedRoutine
from gpugrid.operations.map.worker_cache import Limited, WorkerCache
from gpugrid.pipeline.copies import Allocate
from gpugrid.protocol.jobs import StoredPart
from gpugrid.runtime.context import Context
from gpugrid.units import MIB

# After this long a batch starts no further call. That bounds what an eviction loses, and what
# one worker keeps from the others, when the calls are longer than the client knew.
_LONGEST_S = 2.0
_IDLE_PLAN_BYTES = 512 * MIB


class Input(NamedTuple):
    """One input as it travels to a worker."""

    number: int
    tree: ArrayTree  # its arrays are Stored
    likeness: int
    hint: Hint | None

    def pieces(self) -> list[StoredPart]:
        return [piece for x in self.tree.arrays for piece in x.source.pieces(x.ranges)]


@dataclass
class Answer:
    """The results of a batch. An input that it leaves out was not run, and must be sent again."""

    results: dict[int, ArrayTree | CallFailure] = field(default_factory=dict)
    busy_s: float = 0.0  # from the first call to the last result
    planning_s: float = 0.0
    spans: list[TraceSpan] = field(default_factory=list)


@dataclass(frozen=True)
class MapTask:
    """Calls a routine on a batch of inputs."""

    job: str
    routine: Routine | ShippedRoutine
    inputs: Sequence[Input]
    order: str = "auto"
    stops_on_error: bool = True
    most_result_bytes: int = 2**62
    traces: bool = False
    may_hand_back: bool = False  # all of it, rather than wait behind a long call
    allocate: Allocate | None = None  # of the results, for a caller who has pinned memory
    limited: Limited = nullcontext  # entered for the routine's imports, and again for the calls

    def pieces(self) -> list[StoredPart]:
        return [piece for each in self.inputs for piece in each.pieces()]

    def __call__(self, context: Context) -> Answer:
        cache = context.engine.extension(WorkerCache)
        calls = [_call_for(each, context) for each in self.inputs]
        try:
            routine = cache.routine(self.job, partial(self._unpack, context), self.limited)
        except MemoryError as error:  # the common arguments do not fit
            failure = _explained(CallFailure.of(error), context.worker)
            return Answer(dict.fromkeys((call.index for call in calls), failure))
        with self.limited():
            return self._answer(context, routine, calls)

    def _answer(
        self, context: Context, routine: LoadedRoutine, calls: list[FunctionCall]
    ) -> Answer:
        cache, answer = context.engine.extension(WorkerCache), Answer()
        planner = Planner(cache, cache.timings(routine.function))
        with cache.running(self.job, False, context.cancelled):
            ordered = planner.order(calls, [each.hint for each in self.inputs], self.order)
            began = self._run(context, routine, ordered, answer, is_alone=False)
        planner.learn(ordered)
        for position, call in enumerate(calls):
            if call.failure and (call.failure.is_out_of_memory or call.is_copy_at_fault):
                if call.failure.is_out_of_memory:
                    routine.budget_bytes //= 2
                calls[position] = FunctionCall(
                    call.index, call.input, call.input_bytes, call.likeness
                )
                with cache.running(self.job, True, context.cancelled):
                    self._run(context, routine, [calls[position]], answer, is_alone=True)
        answer.planning_s, answer.busy_s = planner.seconds, time.perf_counter() - began
        for call in calls:
            if outcome := _explained(call.failure, context.worker) if call.failure else call.result:
                answer.results[call.index] = outcome
        device = context.engine.device
        if any(call.failure for call in calls) and (fault := device.fault()):
            raise RuntimeError(fault)
        device.forget_plans(min(_IDLE_PLAN_BYTES, device.memory_bytes // 8))
        context.engine.trim()
        return answer

    def _run(
        self,
        context: Context,
        routine: LoadedRoutine,
        calls: list[FunctionCall],
        answer: Answer,
        is_alone: bool,
    ) -> float:
        """Returns when the first call began."""
        limits = _Limits(self.stops_on_error, self.most_result_bytes)
        spans = answer.spans if self.traces else None
        allocate = self.allocate or recycling.empty
        rules = BatchRules(
            limits.allows,
            limits.note,
            context,
            allocate,
            spans,
            is_alone=is_alone,
            leaves_process=isinstance(self.routine, ShippedRoutine),
            patience_s=_LONGEST_S if self.may_hand_back else math.inf,
        )
        BatchRunner(context.engine.extension(WorkerCache), routine, rules).run(calls)
        return limits.began or time.perf_counter()

    def _unpack(self, context: Context) -> Routine:
        routine = self.routine
        return routine.unpack(context.fetch) if isinstance(routine, ShippedRoutine) else routine


class _Limits:
    """When a batch stops making calls. Its first is always made."""

    def __init__(self, stops_on_error: bool, most_result_bytes: int) -> None:
        self._stops_on_error, self._bytes_left = stops_on_error, most_result_bytes
        self._failed = float("inf")
        self._deadline: float | None = None
        self.began = 0.0

    def allows(self, call: FunctionCall) -> bool:
        if self._deadline is None:
            return True
        is_in_time = time.perf_counter() < self._deadline
        return call.index < self._failed and self._bytes_left > 0 and is_in_time

    def note(self, call: FunctionCall, began: float) -> None:
        if self._deadline is None:
            self.began = began
            self._deadline = began + _LONGEST_S
        self._bytes_left -= call.result_bytes
        if self._stops_on_error and call.failure and not call.failure.is_out_of_memory:
            self._failed = min(self._failed, call.index)


def _explained(failure: CallFailure, worker: str) -> CallFailure:
    """The submitter sees a lack of memory only if the call has found no larger GPU."""
    if not failure.is_out_of_memory:
        return failure
    summary = (
        f"it ran out of memory alone on {worker}, and no larger GPU took it"
        f" ({failure.summary}); split the input, or lend a GPU with more VRAM"
    )
    return replace(failure, summary=summary)


def _call_for(each: Input, context: Context) -> FunctionCall:
    """Raises NotVisible. The files stay open only as long as the call exists."""
    arrays = [
        array._replace(source=array.source.for_task(context.data.spans, array.ranges))
        for array in each.tree.arrays
    ]
    size = sum(array.nbytes for array in arrays)
    return FunctionCall(each.number, each.tree._replace(arrays=arrays), size, each.likeness)
