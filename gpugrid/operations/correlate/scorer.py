"""A task's work on one device: cut into pieces that fit it, and run on its lanes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from gpugrid.operations.correlate.backend import GPU_BATCHES, Indices, LoadedGroup
from gpugrid.operations.correlate.channel import ChannelSamples, Excerpt
from gpugrid.operations.correlate.spec import Scoring
from gpugrid.operations.correlate.templates import TemplateGroup
from gpugrid.pipeline.lane import Lane, Shared
from gpugrid.runtime.context import Context

P = TypeVar("P")
R = TypeVar("R")

_KEPT_GROUPS = 8
_BYTES_PER_POINT = 96  # of a batch, with the temporary arrays
_CPU_POINTS, _CPU_TEMPLATES = 2**17, 128  # a batch stays in the cache
_GPU_POINTS = 2**23  # or as many as fit: each piece costs about a millisecond of Python


@dataclass(frozen=True)
class Work:
    """The offsets from `start` to `stop` of a channel, against some templates."""

    channel: ChannelSamples
    bank_id: str  # names the bank on a device, from one task to the next
    groups: tuple[TemplateGroup, ...]
    scoring: Scoring
    start: int
    stop: int
    delay: int = 0  # offset n's window starts at sample n - delay

    def edges(self) -> tuple[int, int]:
        """The first sample of its blocks, and where they end."""
        blockings = {group.blocking for group in self.groups}
        first = min(self.start - self.start % each.step for each in blockings)
        last = max(each.reach(self.stop) for each in blockings)
        return first - self.delay, last - self.delay

    def extent(self) -> tuple[int, int]:
        """The offset and size of the bytes that it reads."""
        return self.channel.extent(*self.edges())


class BankPiece(NamedTuple):
    """What a lane takes at once: a few templates against a few consecutive blocks."""

    group: TemplateGroup
    starts: Indices  # the offset of each block's first score


class Scorer:
    """Cuts `work` into pieces for this device, and runs steps on them."""

    def __init__(self, context: Context, work: Work) -> None:
        source = work.channel.source.for_task(context.data.spans, [work.extent()])
        self.work = replace(work, channel=replace(work.channel, source=source))
        self._context, device = context, context.engine.device
        self._loaded = context.engine.kept(Scorer, lambda: Shared[LoadedGroup](_KEPT_GROUPS))
        fitting = 1 << (device.memory_bytes // 4096).bit_length() - 1
        self._points = _CPU_POINTS if device.is_host else min(_GPU_POINTS, fitting)
        groups = []
        for group in work.groups:
            rows = (16 if device.is_host else 8) * self._points // group.blocking.size
            groups += group.split(max(1, min(rows, _CPU_TEMPLATES) if device.is_host else rows))
        # A wave of groups stays loaded for all blocks, and the lanes start on different groups.
        self.pieces: list[BankPiece] = []
        for first in range(0, len(groups), _KEPT_GROUPS):
            wave = [piece for group in groups[first:][:_KEPT_GROUPS] for piece in self._cut(group)]
            self.pieces += sorted(wave, key=lambda piece: piece.starts[0])

    def _cut(self, group: TemplateGroup) -> list[BankPiece]:
        blocks = group.blocking.covering(self.work.start, self.work.stop)
        starts = np.arange(blocks.start, blocks.stop) * group.blocking.step
        most = self.blocks_at_once(group)
        return [BankPiece(group, starts[at : at + most]) for at in range(0, len(starts), most)]

    def blocks_at_once(self, group: TemplateGroup) -> int:
        return max(1, self._points // group.blocking.size)

    def run(self, step: Callable[[Lane, P], R], items: Sequence[P]) -> list[R]:
        def quietly(lane: Lane, item: P) -> R:
            with np.errstate(all="ignore"):  # NaN and infinity are samples like any other
                return step(lane, item)

        batch = self._points * (1 if self._context.engine.device.is_host else GPU_BATCHES)
        points = max(batch, *(group.blocking.size for group in self.work.groups))
        return self._context.run(quietly, items, item_bytes=points * _BYTES_PER_POINT)

    def upload_all(self) -> Excerpt:
        """All of the work's samples, ready for any lane."""
        channel, delay, edges = self.work.channel, self.work.delay, self.work.edges()
        return self.run(lambda lane, _: channel.upload(lane, *edges, delay), [None])[0]

    def loaded(self, lane: Lane, group: TemplateGroup) -> LoadedGroup:
        def load() -> LoadedGroup:
            raw = group.upload(lane, self._context.fetch)
            return _group_class(lane)(raw, group, self.work.scoring, self._points)

        key = self.work.bank_id, self.work.scoring, int(group.numbers[0]), len(group)
        return self._loaded.get(lane, key, load)


def _group_class(lane: Lane) -> Callable[..., LoadedGroup]:
    # Imported late, since a GPU worker has no use for SciPy's start-up time.
    if lane.device.is_host:
        from gpugrid.operations.correlate.cpu import CpuGroup

        return CpuGroup
    from gpugrid.operations.correlate.cuda import CudaGroup

    return CudaGroup
