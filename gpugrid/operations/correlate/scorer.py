"""A task's work on one device: cut into pieces that fit it, and run on its lanes."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpugrid.operations.correlate.backend import Bounds, HostBounds, Indices, LoadedGroup, Pairs
from gpugrid.operations.correlate.channel import Channel, Excerpt
from gpugrid.operations.correlate.spec import Scoring
from gpugrid.operations.correlate.templates import TemplateGroup
from gpugrid.pipeline.lane import Lane
from gpugrid.pipeline.recent import Recent
from gpugrid.runtime.context import Context

R = TypeVar("R")

_KEPT_GROUPS = 8
_BYTES_PER_POINT = 96  # of a batch, with the temporary arrays
_CPU_POINTS, _CPU_TEMPLATES = 2**17, 128  # a batch stays in the cache
_GPU_POINTS = 2**23
# The screen pays only where its spectra are used several times.
_LEAST_SCREENED_TEMPLATES, _LEAST_SCREENED_BLOCKS = 4, 3


@dataclass(frozen=True)
class Work:
    """The offsets from `start` to `stop` of a channel, against some templates."""

    channel: Channel
    bank_id: str  # names the bank on a device, from one task to the next
    groups: tuple[TemplateGroup, ...]
    scoring: Scoring
    start: int
    stop: int
    delay: int = 0  # offset n's window starts at sample n - delay

    def extent(self) -> tuple[int, int]:
        """The offset and size of the bytes that it reads."""
        blockings = {group.blocking for group in self.groups}
        first = min(self.start - self.start % each.step for each in blockings)
        last = max(each.reach(self.stop) for each in blockings)
        return self.channel.extent(first - self.delay, last - self.delay)


@dataclass(eq=False)
class Piece:
    """What a lane takes at once: a few templates against a few consecutive blocks."""

    group: TemplateGroup
    starts: Indices  # the offset of each block's first score
    bounds: Bounds | None = None


class _Shared(Generic[R]):
    """The last few things that lanes have put on the device, each by the first to need it."""

    def __init__(self, most: int) -> None:
        self._lock = threading.Lock()
        self._slots = Recent[tuple[threading.Lock, list[R]]](most)

    def get(self, lane: Lane, key: Hashable, make: Callable[[], R]) -> R:
        with self._lock:
            lock, made = self._slots.use(key, lambda: (threading.Lock(), []))
        with lock:
            if not made:
                value = make()
                lane.wait()  # other lanes' streams will read it
                made.append(value)
            return made[0]


class Scorer:
    """Cuts `work` into pieces for this device, and runs steps on them."""

    def __init__(self, context: Context, work: Work) -> None:
        self._context, self._work = context, work
        device = context.engine.device
        work.channel.source.attach()
        self._loaded = context.engine.kept(Scorer, lambda: _Shared[LoadedGroup](_KEPT_GROUPS))
        fitting = 1 << (device.memory_bytes // 1024).bit_length() - 1
        self._points = _CPU_POINTS if device.is_host else min(_GPU_POINTS, fitting)
        groups = []
        for group in work.groups:
            rows = (16 if device.is_host else 2) * self._points // group.blocking.size
            groups += group.split(max(1, min(rows, _CPU_TEMPLATES) if device.is_host else rows))
        # A wave of groups stays loaded for all blocks, and the lanes start on different groups.
        self.pieces: list[Piece] = []
        for first in range(0, len(groups), _KEPT_GROUPS):
            wave = [piece for group in groups[first:][:_KEPT_GROUPS] for piece in self._cut(group)]
            self.pieces += sorted(wave, key=lambda piece: piece.starts[0])
        fits = work.extent()[1] < device.memory_bytes // 8
        self._excerpts = _Shared[Excerpt](len(self.pieces)) if fits else None

    def _cut(self, group: TemplateGroup) -> list[Piece]:
        (size, step), work = group.blocking, self._work
        starts = np.array(group.blocking.covering(work.start, work.stop)) * step
        most = max(1, self._points // size // (1 if self._context.engine.device.is_host else 4))
        return [Piece(group, starts[at : at + most]) for at in range(0, len(starts), most)]

    def run(self, step: Callable[[Lane, Piece], R], pieces: Sequence[Piece]) -> list[R]:
        def quietly(lane: Lane, piece: Piece) -> R:
            with np.errstate(all="ignore"):  # NaN and infinity are samples like any other
                return step(lane, piece)

        points = max(self._points, *(group.blocking.size for group in self._work.groups))
        return self._context.run(quietly, pieces, item_bytes=points * _BYTES_PER_POINT)

    def group(self, lane: Lane, piece: Piece) -> LoadedGroup:
        group, work = piece.group, self._work

        def load() -> LoadedGroup:
            raw = group.upload(lane, self._context.fetch)
            return _group_class(lane)(raw, group, work.scoring, self._points)

        key = work.bank_id, work.scoring, int(group.numbers[0]), len(group)
        return self._loaded.get(lane, key, load)

    def excerpt(self, lane: Lane, piece: Piece) -> Excerpt:
        work, size = self._work, piece.group.blocking.size
        edges = int(piece.starts[0]) - work.delay, int(piece.starts[-1]) + size - work.delay
        if self._excerpts is None:
            return work.channel.upload(lane, *edges, work.delay)
        return self._excerpts.get(
            lane, edges, lambda: work.channel.upload(lane, *edges, work.delay)
        )

    def screen(self, lane: Lane, piece: Piece) -> Bounds:
        """Set the piece's bounds."""
        group, work = piece.group, self._work
        blocks = group.blocking.covering(work.start, work.stop)
        if len(group) < _LEAST_SCREENED_TEMPLATES or len(blocks) < _LEAST_SCREENED_BLOCKS:
            piece.bounds = HostBounds(np.full((len(group), len(piece.starts)), np.inf))
        else:
            excerpt = self.excerpt(lane, piece)
            piece.bounds = self.group(lane, piece).screen(lane, excerpt, piece.starts)
        return piece.bounds

    def pairs(
        self, lane: Lane, piece: Piece, low: NDArray[Any], high: NDArray[Any]
    ) -> Pairs | None:
        """Those whose bound reaches `low` but not `high`, which are for the group's templates."""
        assert piece.bounds
        if not ((piece.bounds.highest >= low) & ~(low >= high)).any():
            return None
        templates, blocks = piece.bounds.between(lane, low, high)
        offsets = range(self._work.start, self._work.stop)
        return Pairs(templates, piece.starts[blocks], offsets) if len(blocks) else None


def _group_class(lane: Lane) -> Callable[..., LoadedGroup]:
    # Imported late, since a GPU worker has no use for SciPy's start-up time.
    if lane.device.is_host:
        from gpugrid.operations.correlate.cpu import CpuGroup

        return CpuGroup
    from gpugrid.operations.correlate.cuda import CudaGroup

    return CudaGroup
