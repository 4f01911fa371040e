"""A whole FFT job: checked before any grid starts, then run into its outputs."""

import contextlib
import fcntl
import functools
import os
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpugrid.client.executors.remote import log
from gpugrid.client.job import Job
from gpugrid.data.buffers import Memory
from gpugrid.errors import JobError
from gpugrid.operations.fft.assembly import Assembly
from gpugrid.operations.fft.destination import Destination, Outputs
from gpugrid.operations.fft.intake import Intake, read_pipe
from gpugrid.operations.fft.live import LiveRun
from gpugrid.operations.fft.operation import run_batch
from gpugrid.operations.fft.options import FftOptions
from gpugrid.operations.fft.plan import Plan, make_plan
from gpugrid.operations.fft.task import FftTask
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.readers.recording import LiveRecording, Recording
from gpugrid.runtime.context import Context
from gpugrid.units import MIB

_PLOT_ROWS = 2048


def plan_for(recording: Recording | LiveRecording, options: FftOptions) -> Plan:
    samples = recording.samples if isinstance(recording, Recording) else None
    return make_plan(options, recording.name, recording.layout, samples)


class FftRun:
    """A context manager: outputs that are unfinished on leaving it are removed or set aside."""

    def __init__(
        self, recording: Recording | LiveRecording, options: FftOptions, outputs: Outputs
    ) -> None:
        self._recording = recording
        self.plan = plan = plan_for(recording, options)
        if outputs.is_only_a_plot and not plan.spec.reduction and (plan.rows or 0) > 2 * _PLOT_ROWS:
            # Keep each bin's peak on the device, rather than fetch rows that no pixel can show.
            average = -(-plan.frames // _PLOT_ROWS)
            spec = replace(plan.spec, power=True, reduction="max", group=average)
            samples = min(plan.samples or 0, spec.span(plan.frames))
            self.plan = replace(plan, spec=spec, average=average, pad=True, samples=samples)
        self.destination = Destination(self.plan, recording, outputs)
        for warning in filter(None, (*recording.warnings, self.plan.retune_warning())):
            log.warning("%s", warning)

    @property
    def bytes_left(self) -> int | None:
        plan, done = self.plan, self.destination.assembly.frames
        if plan.is_live or plan.samples is None:
            return None
        return max(0, plan.samples - done * plan.spec.hop) * plan.spec.stride_bytes

    def run(self, job: Job) -> None:
        plan, destination, recording = self.plan, self.destination, self._recording
        assembly = destination.assembly
        blocks: Generator[NDArray[Any] | None, None, None]
        with job:
            if isinstance(recording, LiveRecording):
                _widen_pipe(recording)
                blocks = live_blocks(job, plan, assembly, functools.partial(_read, recording), True)
            else:
                blocks = _batch_blocks(job, plan, recording, assembly, destination)
            with contextlib.closing(blocks):
                for block in blocks:
                    began = time.perf_counter()
                    destination.add(block)
                    job.summary.write_s += time.perf_counter() - began
        destination.commit()
        summary = job.summary
        summary.details["shape"] = list(plan.shape(destination.rows))
        summary.details["dtype"] = plan.spec.dtype.name
        reads_file = isinstance(recording, Recording) and bool(recording.files)
        summary.find_pace(reads_file, destination.is_file)
        if summary.pace == "network":
            summary.details["local_bytes_per_s"] = _local_rate(plan)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.destination.close(failed=kind is not None)


def live_blocks(
    job: Job, plan: Plan, assembly: Assembly, fill: Callable[[Intake], None], is_pipe: bool
) -> Generator[NDArray[Any], None, None]:
    run = LiveRun(job, plan, assembly, fill, is_pipe)
    yield from run.blocks()
    intake, stride = run.intake, plan.spec.stride_bytes
    if extra := max(0, intake.filled) % stride:
        log.warning("ignoring a partial sample at the end (%d of %d bytes)", extra, stride)
    job.summary.bytes_in = intake.samples * stride
    if is_pipe:
        plan.check_length(intake.samples)
    yield from _conclude(job, plan, assembly, intake.samples)


def _batch_blocks(
    job: Job, plan: Plan, recording: Recording, assembly: Assembly, destination: Destination
) -> Generator[NDArray[Any] | None, None, None]:
    assert plan.samples is not None
    if assembly.frames:
        job.summary.details["resumed_frames"] = assembly.frames
    yield from run_batch(job, plan, recording, assembly, destination.direct)
    yield from _conclude(job, plan, assembly, plan.samples)


def _conclude(job: Job, plan: Plan, assembly: Assembly, samples: int) -> Iterator[NDArray[Any]]:
    if (plan.pad or plan.is_one_row) and (last := assembly.last_row()) is not None:
        yield last
    spec, frames = plan.spec, plan.frames_of(samples)
    dropped = max(0, samples - max(spec.span(frames), frames * spec.hop))
    if dropped:
        what = "average" if plan.average else "frame"
        log.warning(
            "dropped the last %d samples, which fill no %s; --tail pad keeps them", dropped, what
        )
    if assembly.bad_frames:
        fate = f"left out of the {spec.reduction}" if spec.reduction else "not finite in the result"
        log.warning("%d frames hold NaN or infinity, and are %s", assembly.bad_frames, fate)
    job.summary.details |= {
        "frames": frames,
        "dropped_samples": dropped,
        "nan_frames": assembly.bad_frames,
        "settings": plan.settings(),
    }


def _read(recording: LiveRecording, intake: Intake) -> None:
    before = intake.filled
    try:
        with recording.stream:
            read_pipe(intake, recording)
    except OSError as error:
        raise JobError(f"{recording.name}: {error.strerror}; check what feeds it") from None
    if missing := (recording.limit_bytes or intake.filled - before) - (intake.filled - before):
        log.warning("%s ended %d bytes before its header says", recording.name, missing)


def _widen_pipe(recording: LiveRecording) -> None:
    """The default 64 KiB would stall the writer whenever this process is busy for a moment."""
    with contextlib.suppress(OSError, AttributeError):
        fcntl.fcntl(recording.stream, fcntl.F_SETPIPE_SZ, MIB)


def _local_rate(plan: Plan) -> float:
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
