"""An FFT over a stream: rows come out in order while samples still come in."""

import contextlib
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.client import log
from gpugrid.client.executors.base import Executor
from gpugrid.client.operation import Result, Route, Task
from gpugrid.data.buffers import Memory
from gpugrid.operations.common.intake import Cut, StreamBuffer
from gpugrid.operations.fft.operation import Block, Fft
from gpugrid.operations.fft.plan import FftPlan
from gpugrid.operations.fft.task import FftTask
from gpugrid.runtime.context import Outcome
from gpugrid.units import format_time

# Tasks of silence, which compile kernels and pin buffers before the first sample waits for them.
_REHEARSALS = 4
_DEFAULT_DELAY_S = 0.05
_HELD_UP_S = 0.25


class Latencies:
    """How long chunks took from arrival to delivery, and so how long the next may fill."""

    def __init__(self, bound_s: float | None) -> None:
        self._bound_s = bound_s
        self._steps: Counter[int] = Counter()  # a histogram in steps of 1%, for flat memory
        self._transits: deque[float] = deque(maxlen=128)
        self._slowest_transit_s = math.inf
        self._worst_s = 0.0

    def add(self, latency_s: float, transit_s: float) -> None:
        self._steps[math.ceil(math.log(latency_s, 1.01))] += 1
        self._worst_s = max(self._worst_s, latency_s)
        self._transits.append(transit_s)
        self._slowest_transit_s = max(self._transits)

    def delay_s(self) -> float:
        if self._bound_s is None:
            return _DEFAULT_DELAY_S
        # Never down to nothing: more and smaller tasks would only lengthen the transit.
        return max(self._bound_s / 5, 0.9 * self._bound_s - 1.5 * self._slowest_transit_s)

    def as_dict(self) -> dict[str, float]:
        steps = sorted(self._steps)
        below = np.cumsum([self._steps[step] for step in steps]) / self._steps.total()
        p50, p99 = (
            min(1.01 ** steps[i], self._worst_s) for i in np.searchsorted(below, (0.5, 0.99))
        )
        return {"p50_s": p50, "p99_s": p99, "worst_s": self._worst_s}


class LiveFft(Fft):
    """An FFT over a stream, which `fill` reads into a buffer from a thread of its own."""

    def __init__(
        self,
        plan: FftPlan,
        fill: Callable[[StreamBuffer], None],
        is_pipe: bool,
    ) -> None:
        super().__init__(plan)
        self._fill, self._is_pipe = fill, is_pipe
        self._buffer = StreamBuffer(
            plan.spec,
            lambda: self.wake(),
            first_sample=plan.first_sample,
            samples=plan.samples,
            most_frames=plan.chunk_frames,
            pad=plan.pad,
        )
        self._latencies = Latencies(plan.latency_s)
        self._sent: dict[int, tuple[Cut, float]] = {}  # by first frame, with the time
        self._uncut_rehearsals = self._rehearsals = _REHEARSALS if plan.latency_s else 0
        self._is_reading = self._said_held_up = False

    @property
    def position(self) -> float:
        return math.inf if self._buffer.is_spent else self._buffer.cut_frames

    def cut(self, executor: Executor) -> Task | None:
        spec = self.plan.spec
        if self._uncut_rehearsals:
            self._uncut_rehearsals -= 1
            frames = self.plan.chunk_frames
            silence = Memory(np.zeros(spec.span(frames) * spec.stride_bytes, np.uint8))
            return replace(self._task(Cut(silence, 0, frames, 0, 0.0, ())), position=-1)
        if self._rehearsals:
            return None
        if not self._is_reading:
            self._is_reading, self.summary.started = True, time.perf_counter()
            self._buffer.fill_from(self._fill)
        cut, self.due_at = self._buffer.cut(self._latencies.delay_s())
        if not cut:
            return None
        self._sent[cut.first] = cut, time.monotonic()
        return self._task(cut)

    def _task(self, cut: Cut) -> Task:
        data, frames = cut.data, cut.frames
        call = FftTask(self.plan.spec, data, 0, data.size, cut.first, frames, frames)
        sizes = data.data.size, call.result_bytes(frames)
        return Task(call, cut.first, Route.SENT, cut.bytes_in, *sizes)

    def put_back(self, task: Task) -> None:
        raise AssertionError("a task that carries its input is never given up")

    def receive(self, task: Task, outcome: Outcome) -> list[Result]:
        if task.position < 0:
            self._rehearsals -= 1
            return []
        value = outcome.value, *self._sent.pop(task.position)
        return [Result(task.position, value, 1, task.bytes_in, task.result_bytes)]

    def combine(self, values: Iterator[Any]) -> Generator[Block, None, None]:
        buffer, stride = self._buffer, self.plan.spec.stride_bytes
        with contextlib.closing(buffer):
            for rows, cut, sent in values:
                if (block := self.assembly.take(rows, cut.frames)) is not None:
                    yield from [block] if self.plan.spec.reduction else _as_given(block, cut)
                now = time.monotonic()
                self._latencies.add(now - cut.arrived, now - sent)
                self._say_if_held_up()
        buffer.check_end()
        self._report()
        self.summary.bytes_in = buffer.samples * stride
        if self._is_pipe:
            self.plan.check_length(buffer.samples)
        yield from self._conclude(buffer.samples)

    def _say_if_held_up(self) -> None:
        if self._is_pipe and self._buffer.held_up_s > _HELD_UP_S and not self._said_held_up:
            self._said_held_up = True
            log.warning(
                "the input outruns the grid or the output, so back-pressure slows it down;"
                " no sample is dropped here, but a source that cannot wait may drop its own"
            )

    def _report(self) -> None:
        details = self.summary.details
        details["back_pressure_s"] = self._buffer.held_up_s
        if not self.assembly.frames:
            return
        latency = details["latency"] = self._latencies.as_dict()
        if self.plan.latency_s and latency["p99_s"] > self.plan.latency_s:
            log.warning(
                "the p99 latency of %s missed the bound; raise --latency, or lower the input rate",
                format_time(latency["p99_s"]),
            )


def _as_given(block: NDArray[Any], cut: Cut) -> Iterator[NDArray[Any]]:
    """Split a block where the input's arrays ended."""
    edges = sorted({0, cut.frames, *(mark - cut.first for mark in cut.marks)})
    return (block[:, start:end] for start, end in itertools.pairwise(edges))
