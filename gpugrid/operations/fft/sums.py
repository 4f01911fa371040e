"""Power reduced over groups of frames, in pieces that join wherever they were cut."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.operations.fft.spec import Spec


@dataclass(frozen=True)
class Sums:
    """The frames from `first` to `end`, by group. Doubles, since a mean may span 10^8 frames."""

    first: int
    end: int
    # (channels, groups, bins + 1). The last column counts the frames free of NaN and infinity,
    # which are the only ones that the others include.
    values: NDArray[np.float64]

    def bad_frames(self) -> int:
        return len(self.values) * (self.end - self.first) - int(self.values[..., -1].sum())


def join(spec: Spec, pieces: Sequence[Sums]) -> Sums:
    """Neighbouring pieces, in order, as one."""
    if len(pieces) == 1:
        return pieces[0]
    first, end = pieces[0].first, pieces[-1].end
    values = np.zeros((spec.channels, spec.groups_in(first, end - first), spec.bins + 1))
    combine = np.add if spec.reduction == "mean" else np.maximum
    for piece in pieces:
        start = piece.first // spec.group - first // spec.group
        part = values[:, start : start + piece.values.shape[1]]
        combine(part[..., :-1], piece.values[..., :-1], out=part[..., :-1])
        part[..., -1] += piece.values[..., -1]
    return Sums(first, end, values)


def split(spec: Spec, sums: Sums) -> tuple[NDArray[np.float64], Sums | None]:
    """The values of the groups that have ended, and the rest."""
    if sums.end % spec.group == 0:
        return sums.values, None
    first = max(sums.first, sums.end - sums.end % spec.group)
    return sums.values[:, :-1], Sums(first, sums.end, sums.values[:, -1:])


def to_rows(spec: Spec, values: NDArray[np.float64]) -> NDArray[Any]:
    """Result rows. A group with no good frame is NaN."""
    counts = values[..., -1:]
    divisor = np.where(counts > 0, counts if spec.reduction == "mean" else 1, np.nan)
    with np.errstate(over="ignore"):
        return spec.present(values[..., :-1] / divisor).astype(spec.dtype, copy=False)
