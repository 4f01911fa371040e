"""A whole FFT job: checked before any grid starts, then run into its outputs."""

import contextlib
import os
import time
from collections.abc import Generator
from dataclasses import replace
from functools import partial

import numpy as np

from gpugrid.client import log
from gpugrid.data.buffers import Memory
from gpugrid.operations.fft.destination import Destination, Outputs
from gpugrid.operations.fft.intake import read_pipe
from gpugrid.operations.fft.live import LiveFft
from gpugrid.operations.fft.operation import Block, Fft, StoredFft
from gpugrid.operations.fft.plan import FftPlan
from gpugrid.operations.fft.task import FftTask
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.readers.recording import LiveRecording, Recording
from gpugrid.runtime.context import Context
from gpugrid.units import MIB

_PLOT_ROWS = 2048


class FftRun:
    """An FFT with its outputs, which are opened before any grid starts."""

    def __init__(
        self, recording: Recording | LiveRecording, plan: FftPlan, outputs: Outputs
    ) -> None:
        if outputs.is_only_a_plot and not plan.spec.reduction and (plan.rows or 0) > 2 * _PLOT_ROWS:
            # Keep each bin's peak on the device, rather than fetch rows that no pixel can show.
            average = -(-plan.frames // _PLOT_ROWS)
            spec = replace(plan.spec, power=True, reduction="max", group=average)
            samples = min(plan.samples or 0, spec.span(plan.frames))
            plan = replace(plan, spec=spec, average=average, pad=True, samples=samples)
        self.destination = destination = Destination(plan, recording, outputs)
        self._reads_file = isinstance(recording, Recording) and bool(recording.files)
        self.operation: Fft = (
            StoredFft(plan, destination.assembly, recording, destination.direct)
            if isinstance(recording, Recording)
            else LiveFft(plan, partial(read_pipe, recording), True, destination.assembly)
        )
        for warning in filter(None, (*recording.warnings, plan.retune_warning())):
            log.warning("%s", warning)

    def write(self, blocks: Generator[Block, None, None]) -> None:
        """Take the operation's blocks. After a failure, outputs are removed or set aside."""
        plan, summary, destination = self.operation.plan, self.operation.summary, self.destination
        with contextlib.closing(destination), contextlib.closing(blocks):
            for block in blocks:
                began = time.perf_counter()
                destination.add(block)
                summary.write_s += time.perf_counter() - began
            destination.commit()
        summary.details.update(shape=list(plan.shape(destination.rows)), dtype=plan.spec.dtype.name)
        summary.find_pace(self._reads_file, destination.is_file)
        if summary.pace == "network":
            summary.details["local_bytes_per_s"] = _local_rate(plan)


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
