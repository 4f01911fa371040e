"""Cuts a bank against an input into tasks: by template into strips, and each strip by time."""

import heapq
import math
import time
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from gpugrid.client.executors.base import Executor, TaskLimits
from gpugrid.client.operation import Result, Route, T, Task
from gpugrid.data.buffers import Memory
from gpugrid.operations.common.intake import StreamBuffer, read_pipe
from gpugrid.operations.common.resume import Progress
from gpugrid.operations.correlate.bank import Bank
from gpugrid.operations.correlate.channel import ChannelSamples
from gpugrid.operations.correlate.plan import SweepPlan
from gpugrid.operations.correlate.scorer import Work
from gpugrid.operations.correlate.spec import Blocking
from gpugrid.operations.detached.operation import HEAD, Detachable
from gpugrid.operations.detached.sources import Extent
from gpugrid.readers.recording import LiveRecording, Recording
from gpugrid.readers.views import is_lazy
from gpugrid.runtime.context import Call, Outcome
from gpugrid.units import MIB

_MOST_STRIPS = 2**32
_MOST_STRIP_TEMPLATES = 4096  # whose spectra a GPU keeps from one task to the next
_SCORES_PER_BYTE = 16  # in a task, for each byte of input that its executor suits
_LEAST_SCORES = 2**22  # that are worth a task
_USUAL_BLOCKS, _LEAST_BLOCKS = 64, 16  # in a task, which share the cost of its templates' spectra
_MOST_INPUT_BYTES = 128 * MIB  # since a search keeps all of them on the device
_LIVE_DELAY_S = 0.1


class Stretch(NamedTuple):
    """Some offsets of one strip."""

    start: int
    strip: int
    stop: int
    channel: ChannelSamples


@dataclass(frozen=True, kw_only=True)
class SweepTask(Task):
    """A task, with the stretch that it covers."""

    stretch: Stretch


class BankSweep(Detachable[T]):
    """What correlating and filtering share. `reached` is how far each strip's results have come."""

    plan: SweepPlan
    value_type: Any = NDArray[Any] | None

    def __init__(self, plan: SweepPlan, recording: Recording | LiveRecording, bank: Bank) -> None:
        super().__init__()
        self.plan, self.recording, self.bank = plan, recording, bank
        self.strips: list[range] = []
        self.reached: list[int] = []
        self._first, self._least_tasks = 0, 1
        # Tasks start at multiples of this, so that no block is computed twice.
        self._unit = math.lcm(*(Blocking.for_length(n).step for n in set(bank.lengths.tolist())))
        self._most_offsets = 2**62
        self._uncut: list[Stretch] = []  # a heap
        self._buffer: StreamBuffer | None = None
        if isinstance(recording, Recording):
            self.sources = [recording.source]
            self.total_bytes = (plan.samples or 0) * plan.stride_bytes

    def resume(self, progress: Progress) -> None:
        super().resume(progress)
        self._first = self.summary.details["resumed_offset"] = progress.counts["offset"]
        self.total_bytes = ((self.plan.samples or 0) - self._first) * self.plan.stride_bytes

    def progress(self) -> Progress:
        return Progress({"offset": min(self.reached)}, {})

    @property
    def can_checkpoint(self) -> bool:
        return min(self.reached) < (self.plan.offsets or 0)

    @property
    def position(self) -> float:
        if self._uncut:
            return self._uncut[0].start * _MOST_STRIPS + self._uncut[0].strip
        if self._buffer and not self._buffer.is_spent:
            return self._buffer.cut_frames * _MOST_STRIPS
        return math.inf if self.strips else 0

    def cut(self, executor: Executor) -> Task | None:
        if not self.strips:
            # One machine's lanes share each task, and two tasks overlap each other's ends.
            self._least_tasks = executor.limits.least_tasks if executor.is_remote else 2
            strips = -(-self.plan.templates // self._strip_templates(executor.limits))
            self._begin(executor.limits, strips)
        if not self._uncut and self._buffer:
            cut, self.due_at = self._buffer.cut(_LIVE_DELAY_S)
            if cut:
                stride = self.plan.stride_bytes
                channel = self._channel(cut.data, 0, cut.data.size // stride)
                channel = replace(channel, first=cut.data.base // stride)
                self._add(cut.first, cut.first + cut.frames, channel)
        if not self._uncut:
            return None
        route = self._route(executor)
        stretch = heapq.heappop(self._uncut)
        span = self._span(executor.limits, route)
        if (stop := stretch.start - stretch.start % span + span) < stretch.stop:
            heapq.heappush(self._uncut, stretch._replace(start=stop))
            stretch = stretch._replace(stop=stop)
        self.summary.details["by_reference"] = route > Route.SENT
        return self._task(stretch, route, executor)

    def extent_of(self, task: Task) -> Extent:
        assert isinstance(task, SweepTask)
        return task.stretch.start, task.stretch.stop, task.stretch.strip, len(self.strips)

    def cut_as(self, extent: Extent) -> Task:
        start, stop, strip, strips = extent
        if not self.strips:
            self._begin(HEAD.limits, strips)
        self._uncut.remove(rest := next(each for each in self._uncut if each.strip == strip))
        self._uncut += [rest._replace(start=stop)] if stop < rest.stop else []
        heapq.heapify(self._uncut)
        self.summary.details["by_reference"] = False
        return self._task(rest._replace(start=start, stop=stop), Route.READ, HEAD)

    def _begin(self, limits: TaskLimits, count: int) -> None:
        """Make so many strips."""
        plan, recording = self.plan, self.recording
        edges = [plan.templates * index // count for index in range(count + 1)]
        self.strips = list(map(range, edges, edges[1:]))
        self.reached = [self._first] * count
        if isinstance(recording, Recording):
            origin = plan.first_sample * plan.stride_bytes
            channel = self._channel(recording.source, origin, plan.samples or 0)
            return self._add(self._first, plan.offsets or 0, channel)
        self._buffer = StreamBuffer(
            plan,
            self.wake,
            first_sample=plan.first_sample,
            samples=plan.samples,
            most_frames=self._span(limits, Route.SENT),
            pad=True,
        )
        return self._buffer.fill_from(partial(read_pipe, recording))

    def _channel(self, source: Any, origin: int, samples: int) -> ChannelSamples:
        layout = self.plan.layout
        return ChannelSamples(
            source, layout.format, origin, samples, layout.channels, self.plan.channels[0]
        )

    def _add(self, start: int, stop: int, channel: ChannelSamples) -> None:
        self._uncut += [Stretch(start, strip, stop, channel) for strip in range(len(self.strips))]

    def _strip_templates(self, limits: TaskLimits) -> int:
        """As many as fit a task, since each strip needs the samples again; fewer to make tasks."""
        plan = self.plan
        offsets = min(plan.offsets or math.inf, _USUAL_BLOCKS * self._unit)
        fitting = self._most_scores(limits, Route.SENT) // max(offsets, self._unit)
        stretches = -(-(plan.offsets or 2**62) // (_LEAST_BLOCKS * self._unit))
        strips = -(-self._wanted_tasks() // stretches)
        return max(1, min(int(fitting), _MOST_STRIP_TEMPLATES, -(-plan.templates // strips)))

    def _wanted_tasks(self) -> int:
        scores = max(self.plan.offsets or 2**62, self._unit) * self.plan.templates
        return max(1, min(self._least_tasks, scores // _LEAST_SCORES))

    def _span(self, limits: TaskLimits, route: Route) -> int:
        """The offsets in a task."""
        plan, unit = self.plan, self._unit
        input_bytes = limits.held_bytes // 2 if route is Route.SENT else limits.input_bytes
        input_bytes = min(plan.chunk_bytes or input_bytes, self._most_input_bytes(limits))
        fitting = self._most_scores(limits, route) // (len(self.strips[-1]) * len(plan.channels))
        most = max(1, min(fitting, input_bytes // plan.stride_bytes) // unit)
        # All of one size, since a short last one would pay for its templates' spectra in full.
        units = -(-(plan.offsets or 2**62) // unit)
        stretches = max(-(-self._wanted_tasks() // len(self.strips)), -(-units // most))
        return min(-(-units // stretches) * unit, self._most_offsets)

    def _most_input_bytes(self, limits: TaskLimits) -> int:
        return _MOST_INPUT_BYTES

    def _most_scores(self, limits: TaskLimits, route: Route) -> int:
        return _SCORES_PER_BYTE * limits.input_bytes

    def _route(self, executor: Executor) -> Route:
        stored = self.recording if isinstance(self.recording, Recording) else None
        can_read = stored and (
            stored.files or (executor.shares_memory and not is_lazy(stored.source))
        )
        return min(self.route, Route.READ) if can_read else Route.SENT

    def _task(self, stretch: Stretch, route: Route, executor: Executor) -> Task:
        plan, (start, strip, stop, channel) = self.plan, stretch
        groups = self.bank.groups(
            self.strips[strip], plan.scoring.normalize == "pearson", not executor.shares_memory
        )
        work = Work(channel, self.bank.id, groups, plan.scoring, start, stop, plan.delay)
        size = 0
        if route is Route.SENT:
            began, (offset, size) = time.perf_counter(), work.extent()
            data = channel.source.view(offset, size)
            data = channel.source.read(offset, size) if data is None else data
            work = replace(work, channel=replace(channel, source=Memory(data, offset)))
            self.summary.read_s += time.perf_counter() - began
        call, result_bytes = self._call(work, route, executor)
        share = (stop - start) * plan.stride_bytes * len(self.strips[strip]) // plan.templates
        position = start * _MOST_STRIPS + strip
        pieces = partial(work.channel.source.pieces, [work.extent()])
        sizes = max(1, share), size, result_bytes
        return SweepTask(call, position, route, *sizes, pieces=pieces, stretch=stretch)

    @abstractmethod
    def _call(self, work: Work, route: Route, executor: Executor) -> tuple[Call, int]:
        """What the worker runs, and the bytes that are expected back."""

    def put_back(self, task: Task) -> None:
        assert isinstance(task, SweepTask)
        heapq.heappush(self._uncut, task.stretch)

    def receive(self, task: Task, outcome: Outcome) -> list[Result]:
        assert isinstance(task, SweepTask)
        start, strip, stop, _ = task.stretch
        value, held_bytes = (start, strip, stop, outcome.value), getattr(outcome.value, "nbytes", 0)
        return [Result(task.position, value, 1, task.bytes_in, held_bytes)]

    def _in_order(self, values: Iterator[Any]) -> Iterator[tuple[int, int, Any]]:
        """Each task's strip, first offset and value; and then the checks of the whole input."""
        try:
            for start, strip, stop, value in values:
                self.reached[strip] = stop
                yield strip, start, value
        finally:
            if self._buffer:
                self._buffer.close()
        samples = self.plan.samples or 0
        if self._buffer:
            self._buffer.check_end()
            self.plan.check_length(samples := self._buffer.samples)
        self.summary.bytes_in = (samples - self._first) * self.plan.stride_bytes
        self.summary.details.update(templates=self.plan.templates, settings=self.plan.settings())
