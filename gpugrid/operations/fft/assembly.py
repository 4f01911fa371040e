"""Turns tasks' results, taken in order, into result rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.operations.common.resume import Progress
from gpugrid.operations.fft.spec import Spec
from gpugrid.operations.fft.sums import Sums, join, split, to_rows
from gpugrid.operations.fft.task import Rows


@dataclass
class Assembly:
    """How far a job has got, and the sums of the row that is still open."""

    spec: Spec
    frames: int = 0  # taken so far
    bad_frames: int = 0
    carry: Sums | None = None  # of the group that has not ended

    @classmethod
    def resumed(cls, spec: Spec, progress: Progress) -> "Assembly":
        frames, carry = progress.counts["frames"], progress.arrays["carry"]
        sums = Sums(frames - frames % spec.group, frames, carry) if carry.size else None
        return cls(spec, frames, progress.counts["bad_frames"], sums)

    def progress(self) -> Progress:
        carry = self.carry.values if self.carry else np.empty(0)
        return Progress({"frames": self.frames, "bad_frames": self.bad_frames}, {"carry": carry})

    @property
    def rows(self) -> int:
        """How many rows are finished."""
        return self.frames // self.spec.group if self.spec.reduction else self.frames

    def take(self, result: Rows | Sums, frames: int) -> NDArray[Any] | None:
        """The rows that this result finishes, unless there are none or a worker wrote them."""
        self.frames += frames
        if isinstance(result, Rows):
            self.bad_frames += result.bad_frames
            return result.values
        self.bad_frames += result.bad_frames()
        pieces = [self.carry, result] if self.carry else [result]
        ended, self.carry = split(self.spec, join(self.spec, pieces))
        return to_rows(self.spec, ended) if ended.size else None

    def last_row(self) -> NDArray[Any] | None:
        """The group that the input ended in."""
        return to_rows(self.spec, self.carry.values) if self.carry else None
