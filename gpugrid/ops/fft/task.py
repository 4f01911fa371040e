"""One FFT task: a run of frames, taken through the pipeline chunk by chunk."""

import threading
import weakref
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpugrid.buffers import Memory, Sink, Source
from gpugrid.ops.context import Context
from gpugrid.ops.fft.spec import Spec
from gpugrid.ops.fft.sums import Sums, join
from gpugrid.pipeline.engine import Engine
from gpugrid.pipeline.lane import Lane


class Kernels(Protocol):
    """Both take `size` bytes at `offset`, which hold `frames` frames or all but their end."""

    piece_bytes: int | None  # the back end's own limit on a chunk

    def rows(
        self, lane: Lane, source: Source, offset: int, size: int, frames: int
    ) -> tuple[Any, NDArray[np.int64]]:
        """(channels, frames, bins) on the device, and a count of the frames that hold NaN.

        The count is right once the lane's stream has drained.
        """

    def sums(
        self, lane: Lane, source: Source, offset: int, size: int, frames: int, phase: int
    ) -> NDArray[np.float64]:
        """The values of a Sums, for frames that start `phase` frames into a group."""


@dataclass(frozen=True)
class Rows:
    values: NDArray[Any] | None  # (channels, frames, bins); None once written to the sink
    bad_frames: int


@dataclass(frozen=True)
class FftTask:
    spec: Spec
    source: Source
    origin: int  # where frame 0 starts in the source, in bytes
    limit: int  # where the samples end
    first: int
    frames: int
    chunk_frames: int
    sink: Sink | None = None  # the whole output, (channels, sink_frames, bins)
    sink_frames: int = 0

    def extent(self, first: int, frames: int) -> tuple[int, int]:
        """The offset and size of the bytes that those frames are made of."""
        offset = self.origin + first * self.spec.hop * self.spec.stride_bytes
        return offset, min(self.spec.span(frames) * self.spec.stride_bytes, self.limit - offset)

    def __call__(self, context: Context, width: int | None = None) -> Rows | Sums:
        spec, engine = self.spec, context.engine
        self.source.attach()
        kernels = _kernels_for(engine, spec)
        step = self.chunk_frames
        if kernels.piece_bytes:
            step = min(step, spec.chunk_frames(kernels.piece_bytes))
        end = self.first + self.frames

        def run(function: Any) -> list[Any]:
            def on_chunk(lane: Lane, first: int) -> Any:
                return function(lane, first, min(step, end - first))

            need = self.extent(self.first, step)[1] + 4 * step * spec.frame_bytes
            starts = range(self.first, end, step)
            return engine.run(
                on_chunk, starts, item_bytes=need, width=width, cancelled=context.cancelled
            )

        def reduce(lane: Lane, first: int, frames: int) -> Sums:
            extent, phase = self.extent(first, frames), first % spec.group
            return Sums(
                first, first + frames, kernels.sums(lane, self.source, *extent, frames, phase)
            )

        if spec.reduction:
            return join(spec, run(reduce))

        values = None
        if self.sink is None:
            values = np.empty((spec.channels, self.frames, spec.bins), spec.dtype)
            sink, pitch = Memory(values, self.first * spec.row_bytes), self.frames
        else:
            self.sink.attach()
            sink, pitch = self.sink, self.sink_frames

        def transform(lane: Lane, first: int, frames: int) -> int:
            rows, bad = kernels.rows(lane, self.source, *self.extent(first, frames), frames)
            for channel in range(spec.channels):
                lane.download(rows[channel], sink, (channel * pitch + first) * spec.row_bytes)
            return int(bad[0])

        return Rows(values, sum(run(transform)))


_lock = threading.Lock()
_recent: weakref.WeakKeyDictionary[Engine, dict[Spec, Kernels]] = weakref.WeakKeyDictionary()
_RECENT_SPECS = 2  # each may hold a window as large as a frame


def _kernels_for(engine: Engine, spec: Spec) -> Kernels:
    with _lock:
        recent = _recent.setdefault(engine, {})
        recent[spec] = recent.pop(spec, None) or _make_kernels(engine, spec)
        if len(recent) > _RECENT_SPECS:
            del recent[next(iter(recent))]
        return recent[spec]


def _make_kernels(engine: Engine, spec: Spec) -> Kernels:
    # Late, since a GPU worker has no use for SciPy's start-up time.
    if engine.device.backend == "cpu":
        from gpugrid.ops.fft.cpu import CpuKernels

        return CpuKernels(spec)
    from gpugrid.ops.fft.cuda import CudaKernels

    return engine.submit(lambda lane: CudaKernels(spec, lane)).result()
