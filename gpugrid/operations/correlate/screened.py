"""The screen of a whole task, and the pairs that it leaves to be scored exactly."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugrid.operations.correlate.backend import (
    Bounds,
    HostBounds,
    Indices,
    LoadedGroup,
    Pairs,
    TooManyCandidates,
)
from gpugrid.operations.correlate.scorer import BankPiece, Scorer, Work
from gpugrid.operations.correlate.templates import TemplateGroup
from gpugrid.pipeline.lane import Lane
from gpugrid.runtime.context import Context

# The screen pays only where its spectra are used several times.
_LEAST_SCREENED_TEMPLATES, _LEAST_SCREENED_BLOCKS = 4, 3


class Selection(NamedTuple):
    """Pairs that the screen has passed: of one group, and of as many blocks as a piece has."""

    group: TemplateGroup
    pairs: Pairs


class ScreenedWork:
    """All of a task's samples on the device, and the bounds of all its pieces.

    Nothing waits for the device between pieces. A small kernel would queue behind the other lanes'
    large ones, and all lanes would then come back to Python at once, leaving the device idle.
    """

    def __init__(self, context: Context, work: Work) -> None:
        self.scorer, self._work = Scorer(context, work), work
        self.excerpt = self.scorer.upload_all()
        pieces = self.scorer.pieces
        # By lane: the group that its queued kernels read, which the device's cache may drop.
        self._in_use: dict[int, LoadedGroup] = {}
        self._bounds = list(zip(pieces, self.scorer.run(self._screen, pieces), strict=True))
        self._in_use.clear()

    def _screen(self, lane: Lane, piece: BankPiece) -> Bounds:
        group = piece.group
        blocks = group.blocking.covering(self._work.start, self._work.stop)
        if len(group) < _LEAST_SCREENED_TEMPLATES or len(blocks) < _LEAST_SCREENED_BLOCKS:
            return HostBounds(np.full((len(group), len(piece.starts)), np.inf))
        loaded = self.scorer.loaded(lane, group)
        if self._in_use.get(lane.index, loaded) is not loaded:
            lane.wait()
        self._in_use[lane.index] = loaded
        return loaded.screen(lane, self.excerpt, piece.starts)

    def highest(self, floors: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each template of the bank, its highest bound or else its floor."""

        def find(lane: Lane, highest: NDArray[np.float64]) -> NDArray[np.float64]:
            for piece, bounds in self._bounds:
                numbers = piece.group.numbers
                highest[numbers] = np.fmax(highest[numbers], bounds.highest(lane))
            return highest

        return self.scorer.run(find, [floors.copy()])[0]

    def select(
        self, low: NDArray[Any], high: NDArray[Any], most: float = np.inf
    ) -> list[Selection]:
        """The pairs whose bound reaches their template's `low` but not its `high`.

        Raises TooManyCandidates for more than `most`.
        """

        def find(lane: Lane, _: None) -> list[Selection]:
            found: dict[int, list[tuple[BankPiece, Indices, Indices]]] = defaultdict(list)
            count = 0
            for piece, bounds in self._bounds:
                numbers = piece.group.numbers
                templates, blocks = bounds.between(lane, low[numbers], high[numbers])
                found[id(piece.group)].append((piece, templates, piece.starts[blocks]))
                if (count := count + len(blocks)) > most:
                    raise TooManyCandidates
            selections = []
            for parts in found.values():
                pieces, templates_of, starts_of = zip(*parts, strict=True)
                selections += self._regroup(
                    pieces[0].group, np.concatenate(templates_of), np.concatenate(starts_of)
                )
            return selections

        return self.scorer.run(find, [None])[0]

    def _regroup(
        self, group: TemplateGroup, templates: Indices, starts: Indices
    ) -> list[Selection]:
        ranks = np.unique(starts, return_inverse=True)[1] // self.scorer.blocks_at_once(group)
        order, offsets = np.lexsort((templates, ranks)), range(self._work.start, self._work.stop)
        parts = np.split(order, np.flatnonzero(np.diff(ranks[order])) + 1)
        return [
            Selection(group, Pairs(templates[at], starts[at], offsets)) for at in parts if len(at)
        ]
