"""An FFT over an input of known length, by reference where the workers can see it."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.client.job import Job, Task
from gpugrid.data.buffers import Memory
from gpugrid.data.files import NotVisible
from gpugrid.operations.fft.assembly import Assembly
from gpugrid.operations.fft.plan import Plan
from gpugrid.operations.fft.targets import Target
from gpugrid.operations.fft.task import FftTask
from gpugrid.operations.sizing import SMALL_CHUNK_BYTES, auto_chunk_bytes, chunks_per_task
from gpugrid.readers.recording import Recording
from gpugrid.readers.views import SlicedArray


def run_batch(
    job: Job, plan: Plan, recording: Recording, assembly: Assembly, direct: Target | None
) -> Iterator[NDArray[Any] | None]:
    """A block for each task, from where `assembly` stands. None if no rows came back.

    Workers write to `direct` themselves where they can.
    """
    source, in_process = recording.source, job.session.in_process
    # A Dask or HDF5 array is not to be read from many threads in small pieces.
    is_lazy = isinstance(source, SlicedArray) and not isinstance(source.array, np.ndarray)
    ways: list[tuple[bool, Target | None]] = [(False, None)]
    if recording.files or (in_process and not is_lazy):
        ways.insert(0, (True, None))
        if direct and direct.sink(in_process) and not plan.spec.reduction:
            ways.insert(0, (True, direct))
    for by_reference, target in ways:
        try:
            tasks = _tasks(job, plan, recording, assembly.frames, by_reference, target)
            for task, result in job.ordered(tasks):
                assert isinstance(task.call, FftTask)
                yield assembly.take(result, task.call.frames)
        except NotVisible:
            continue
        job.summary.details["by_reference"] = by_reference
        return


def _tasks(
    job: Job,
    plan: Plan,
    recording: Recording,
    start: int,
    by_reference: bool,
    target: Target | None,
) -> Iterator[Task]:
    assert plan.samples is not None
    spec, total, chunk_frames = plan.spec, plan.frames, plan.chunk_frames
    origin = plan.first_sample * spec.stride_bytes
    limit = origin + plan.samples * spec.stride_bytes
    whole = FftTask(spec, recording.source, origin, limit, 0, total, chunk_frames)

    def held_bytes(frames: int) -> int:
        sent = 0 if by_reference else spec.span(frames) * spec.stride_bytes
        return sent + (0 if target else whole.result_bytes(frames))

    if plan.chunk_bytes is None:
        larger = spec.chunk_frames(auto_chunk_bytes(limit - origin))
        if held_bytes(larger) <= SMALL_CHUNK_BYTES // 2:
            whole = replace(whole, chunk_frames=(chunk_frames := larger))
    step = chunk_frames * chunks_per_task(
        job.session,
        chunks=-(-total // chunk_frames),
        chunk_bytes=chunk_frames * max(spec.hop * spec.stride_bytes, spec.frame_bytes),
        held_bytes=held_bytes(chunk_frames),
    )
    for first in range(start, total, step):
        call = replace(whole, first=first, frames=min(step, total - first))
        offset, size = call.extent(first, call.frames)
        if target:
            call = replace(call, sink=target.sink(job.session.in_process), sink_frames=total)
        if not by_reference:
            began = time.perf_counter()
            data = recording.source.view(offset, size)
            data = recording.source.read(offset, size) if data is None else data
            call = replace(call, source=Memory(data, offset))
            job.summary.read_s += time.perf_counter() - began
        is_last = first + step >= total
        bytes_in = limit - offset if is_last else step * spec.hop * spec.stride_bytes
        yield Task(call, -(-call.frames // chunk_frames), bytes_in, held_bytes(call.frames))
