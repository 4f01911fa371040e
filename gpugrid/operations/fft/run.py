"""A whole FFT job: checked before any grid starts, then run into its outputs."""

import os
import time
from collections.abc import Generator
from dataclasses import replace
from functools import partial

import numpy as np

from gpugrid.data.buffers import Memory
from gpugrid.operations.common.destination import Outputs
from gpugrid.operations.common.intake import read_pipe
from gpugrid.operations.common.reading import say_warnings
from gpugrid.operations.common.run import RecordingRun
from gpugrid.operations.fft.destination import FftDestination
from gpugrid.operations.fft.live import LiveFft
from gpugrid.operations.fft.operation import Block, Fft, StoredFft
from gpugrid.operations.fft.plan import FftPlan
from gpugrid.operations.fft.plot import PlotRanges
from gpugrid.operations.fft.task import FftTask
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.readers.recording import LiveRecording, Recording
from gpugrid.runtime.context import Context
from gpugrid.units import MIB

_PLOT_ROWS = 2048


def fft_of(recording: Recording | LiveRecording, plan: FftPlan, is_only_a_plot: bool) -> Fft:
    if is_only_a_plot and not plan.spec.reduction and (plan.rows or 0) > 2 * _PLOT_ROWS:
        # Keep each bin's peak on the device, rather than fetch rows that no pixel can show.
        average = -(-plan.frames // _PLOT_ROWS)
        spec = replace(plan.spec, power=True, reduction="max", group=average)
        samples = min(plan.samples or 0, spec.span(plan.frames))
        plan = replace(plan, spec=spec, average=average, pad=True, samples=samples)
    if isinstance(recording, Recording):
        return StoredFft(plan, recording)
    live = LiveFft(plan, partial(read_pipe, recording), is_pipe=True)
    live.recording = recording
    return live


class FftRun(RecordingRun[Block]):
    """An FFT with its outputs."""

    def __init__(self, fft: Fft, outputs: Outputs, ranges: PlotRanges) -> None:
        super().__init__(fft, FftDestination(fft, outputs, ranges))
        say_warnings([*fft.recording.warnings, fft.plan.retune_warning()])

    def write(self, items: Generator[Block, None, None]) -> None:
        super().write(items)
        summary = self.operation.summary
        if summary.pace == "network":
            summary.details["local_bytes_per_s"] = _local_rate(self.operation.plan)


def _local_rate(plan: FftPlan) -> float:
    """Bytes a second that this machine's CPU manages, from a short trial."""
    spec = plan.spec
    frames = spec.chunk_frames(8 * MIB)
    if (size := spec.span(frames) * spec.stride_bytes) > 16 * MIB:
        return 0.0  # the trial itself would be slow
    data = Memory(np.frombuffer(os.urandom(size), np.uint8) & 0x3F | 0x20)  # no NaN, no subnormal
    task = FftTask(spec, data, 0, size, 0, frames, frames)
    with Engine(EngineOptions("cpu")) as engine:
        task(Context(engine))
        began = time.perf_counter()
        task(Context(engine))
        return frames * spec.hop * spec.stride_bytes / (time.perf_counter() - began)
