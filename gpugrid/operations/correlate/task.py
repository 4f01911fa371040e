"""The three tasks of a correlation: peaks, each template's best score, and all scores."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.buffers import Memory, Sink
from gpugrid.operations.correlate import peaks
from gpugrid.operations.correlate.backend import Matches, Pairs, TooManyCandidates
from gpugrid.operations.correlate.channel import Excerpt
from gpugrid.operations.correlate.peaks import CANDIDATE, Candidates
from gpugrid.operations.correlate.scorer import BankPiece, Scorer, Work
from gpugrid.operations.correlate.screened import ScreenedWork, Selection
from gpugrid.operations.correlate.templates import TemplateGroup
from gpugrid.pipeline.lane import Lane
from gpugrid.runtime.context import Context


@dataclass(frozen=True)
class PeaksTask:
    """Gives the candidates for peaks, or None if there are more than `most`."""

    work: Work
    threshold: float
    gaps: NDArray[np.int64]  # for each template of the bank
    most: int

    def __call__(self, context: Context) -> Candidates | None:
        screened, work = ScreenedWork(context, self.work), self.work
        with np.errstate(over="ignore"):
            threshold = float(work.scoring.rounded(np.array(self.threshold)))
        counts: list[int] = []

        def search(lane: Lane, selection: Selection) -> Candidates:
            (group, pairs), found = selection, []
            limits = threshold, self.gaps[group.numbers], self.most
            loaded = screened.scorer.loaded(lane, group)
            for each in loaded.candidates(lane, screened.excerpt, pairs, *limits):
                found.append(_candidates(group, *each))
                counts.append(len(found[-1]))
                if sum(counts) > self.most:
                    raise TooManyCandidates
            return peaks.joined(found)

        low, high = np.full((2, len(self.gaps)), [[threshold], [np.nan]])
        try:
            found = peaks.joined(screened.scorer.run(search, screened.select(low, high, self.most)))
        except TooManyCandidates:
            return None
        return peaks.thin(found, work.scoring, self.gaps, work.start, work.stop)


@dataclass(frozen=True)
class MaxTask:
    """Gives each template's best score, unless it is sure to be below the best so far."""

    work: Work
    floors: NDArray[np.float64]  # the best so far, for each template of the bank

    def __call__(self, context: Context) -> Candidates:
        screened, scoring = ScreenedWork(context, self.work), self.work.scoring

        def best_of(lane: Lane, selection: Selection) -> Candidates:
            group, pairs = selection
            batches = screened.scorer.loaded(lane, group).best(lane, screened.excerpt, pairs)
            return peaks.best(
                peaks.joined([_candidates(group, *each) for each in batches]), scoring
            )

        def search(low: NDArray[np.float64], high: NDArray[np.float64]) -> Candidates:
            return peaks.joined(screened.scorer.run(best_of, screened.select(low, high)))

        # First each template's likeliest block, whose exact score then rules out nearly all others.
        highest, floors = screened.highest(self.floors), self.floors.copy()
        likeliest = search(highest, np.full(len(highest), np.nan))
        np.fmax.at(floors, likeliest["template"], scoring.judged(likeliest["score"]))
        return peaks.best(peaks.joined([likeliest, search(floors, highest)]), scoring)


@dataclass(frozen=True)
class ScoresTask:
    """Gives the scores at multiples of `decimate`, or writes them to the output.

    There is a row for each template and, for a filter, for each of `channels`.
    """

    work: Work
    channels: tuple[int, ...]
    decimate: int
    is_rounded: bool
    sink: Sink | None = None  # the whole output
    sink_columns: int = 0

    def writing_to(self, sink: Sink | None, columns: int) -> "ScoresTask":
        return replace(self, sink=sink, sink_columns=columns)

    @property
    def _columns(self) -> range:
        return range(-(-self.work.start // self.decimate), -(-self.work.stop // self.decimate))

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.channels) * sum(map(len, self.work.groups)), len(self._columns)

    @property
    def result_bytes(self) -> int:
        return math.prod(self._shape) * self.work.scoring.dtype.itemsize

    def __call__(self, context: Context) -> NDArray[Any] | None:
        work, values = self.work, None
        sink, pitch = self.sink, self.sink_columns
        if sink is None:
            values, pitch = np.empty(self._shape, work.scoring.dtype), len(self._columns)
            first_row = min(int(group.numbers[0]) for group in work.groups)
            sink = Memory(values, (first_row * pitch + self._columns.start) * values.itemsize)
        sink.attach()
        try:
            scorer = Scorer(context, work)
            # Channels are interleaved, so each would otherwise upload all the others too.
            shared = scorer.upload_all() if len(self.channels) > 1 else None
            items = list(itertools.product(scorer.pieces, range(len(self.channels))))
            scorer.run(
                lambda lane, item: self._write(scorer, shared, sink, pitch, lane, *item), items
            )
        finally:
            sink.detach()
        return values

    def _write(
        self,
        scorer: Scorer,
        shared: Excerpt | None,
        sink: Sink,
        pitch: int,
        lane: Lane,
        piece: BankPiece,
        row: int,
    ) -> None:
        work, decimate = scorer.work, self.decimate
        column = -(-max(int(piece.starts[0]), work.start) // decimate)
        stop = min(int(piece.starts[-1]) + piece.group.blocking.step, work.stop)
        if not (offsets := range(column * decimate, stop, decimate)):
            return
        first, last = (int(piece.starts[end]) - work.delay for end in (0, -1))
        last += piece.group.blocking.size
        excerpt = shared or work.channel.upload(lane, first, last, work.delay)
        excerpt = excerpt._replace(channel=self.channels[row])
        group = scorer.loaded(lane, piece.group)
        for index, scores in group.scores(lane, excerpt, piece.starts, offsets, self.is_rounded):
            place = (row + int(piece.group.numbers[index])) * pitch + column
            lane.download(scores, sink, place * scores.itemsize)


def _candidates(group: TemplateGroup, pairs: Pairs, matches: Matches) -> Candidates:
    found = np.empty(len(matches.pairs), CANDIDATE)
    found["template"] = group.numbers[pairs.templates[matches.pairs]]
    found["offset"] = pairs.starts[matches.pairs] + matches.columns
    found["score"], found["is_peak"] = matches.scores, matches.are_peaks
    return found
