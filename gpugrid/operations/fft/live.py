"""An FFT over a stream: rows come out in order while samples still come in."""

import itertools
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.client.executors.remote import log
from gpugrid.client.job import Flight, Job, Task
from gpugrid.data.buffers import Memory
from gpugrid.operations.fft.assembly import Assembly
from gpugrid.operations.fft.intake import Cut, Full, Intake
from gpugrid.operations.fft.plan import Plan
from gpugrid.operations.fft.task import FftTask
from gpugrid.units import format_time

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


class LiveRun:
    """Three threads: `fill` reads the input, one cuts and submits, and the caller delivers."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        assembly: Assembly,
        fill: Callable[[Intake], None],
        is_pipe: bool,
    ) -> None:
        self._job, self._plan, self._assembly = job, plan, assembly
        self._fill, self._is_pipe = fill, is_pipe
        self.intake = Intake(plan, plan.chunk_frames)
        self._latencies = Latencies(plan.latency_s)
        self._changed = threading.Condition()
        self._window: deque[Flight] = deque()
        self._cuts: deque[tuple[Cut, float]] = deque()
        self._over = False
        self._error: BaseException | None = None
        self._said_held_up = False

    def blocks(self) -> Iterator[NDArray[Any]]:
        if self._plan.latency_s:
            self._warm_up()
        for work in (self._read, self._submit):
            threading.Thread(target=work, name=f"gpugrid{work.__name__}", daemon=True).start()
        try:
            while self._has_next():
                (cut, sent), flight = self._cuts[0], self._window[0]
                block = self._assembly.take(self._job.finish(flight), cut.frames)
                if block is not None:
                    yield from [block] if self._plan.spec.reduction else _as_given(block, cut)
                now = time.monotonic()
                self._latencies.add(now - cut.arrived, now - sent)
                self._say_if_held_up()
                with self._changed:
                    self._cuts.popleft()
                    self._window.popleft()
                    self._changed.notify_all()
        finally:
            self.intake.close()
            self._finish()
        if self._error:
            raise self._error
        self._report()

    def _has_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._window or self._over)
            return bool(self._window)

    def _finish(self) -> None:
        with self._changed:
            self._over = True
            self._changed.notify_all()

    def _read(self) -> None:
        try:
            self._fill(self.intake)
        except Full:
            pass
        except BaseException as error:  # raised to the caller after the rows before it
            self._error = error
        finally:
            self.intake.end()

    def _submit(self) -> None:
        try:
            for cut in self.intake.cuts(self._latencies.delay_s):
                task = self._task(cut)
                with self._changed:
                    if self._over:
                        return
                    self._cuts.append((cut, time.monotonic()))
                    self._window.append(self._job.start(task, is_urgent=True))
                    self._changed.notify_all()
                    # Waiting here, before the next cut, lets that one grow meanwhile.
                    while not (self._over or self._job.has_room(self._window, task)):
                        self._changed.wait()
        except BaseException as error:
            self._error = error
        finally:
            self._finish()

    def _task(self, cut: Cut) -> Task:
        spec = self._plan.spec
        call = FftTask(spec, cut.data, 0, cut.data.size, cut.first, cut.frames, cut.frames)
        return Task(call, 1, cut.bytes_in, cut.data.data.size + call.result_bytes(cut.frames))

    def _warm_up(self) -> None:
        """Have kernels compiled and buffers pinned before the first sample waits for them."""
        spec, frames = self._plan.spec, self._plan.chunk_frames
        silence = Memory(np.zeros(spec.span(frames) * spec.stride_bytes, np.uint8))
        self._job.rehearse(self._task(Cut(silence, 0, frames, 0, 0.0, ())))

    def _say_if_held_up(self) -> None:
        if self._is_pipe and self.intake.held_up_s > _HELD_UP_S and not self._said_held_up:
            self._said_held_up = True
            log.warning(
                "the input outruns the grid or the output, so back-pressure slows it down;"
                " no sample is dropped here, but a source that cannot wait may drop its own"
            )

    def _report(self) -> None:
        details = self._job.summary.details
        details["back_pressure_s"] = self.intake.held_up_s
        if not self._assembly.frames:
            return
        latency = details["latency"] = self._latencies.as_dict()
        if self._plan.latency_s and latency["p99_s"] > self._plan.latency_s:
            log.warning(
                "the p99 latency of %s missed the bound; raise --latency, or lower the input rate",
                format_time(latency["p99_s"]),
            )


def _as_given(block: NDArray[Any], cut: Cut) -> Iterator[NDArray[Any]]:
    """Split a block where the input's arrays ended."""
    edges = sorted({0, cut.frames, *(mark - cut.first for mark in cut.marks)})
    return (block[:, start:end] for start, end in itertools.pairwise(edges))
