"""What a score is, and how overlap-save cuts the input into blocks."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

MAX_TEMPLATE_SAMPLES = 2**22
LEAST_BLOCK, MOST_FUSED_BLOCK = 1024, 16384
_MOST_ROOMY_BLOCK = 2**20

Normalize = Literal["none", "template", "pearson"]


class Blocking(NamedTuple):
    """Block `b` is `size` samples from `b * step` on, and gives the scores of `step` offsets."""

    size: int
    step: int

    @classmethod
    def for_length(cls, length: int) -> "Blocking":
        """Blocks overlap by a quarter; by half where that fits the fused kernel or saves memory."""
        size = max(LEAST_BLOCK, 4 << max(0, length - 2).bit_length())
        if size == 2 * MOST_FUSED_BLOCK or size > _MOST_ROOMY_BLOCK:
            return cls(size // 2, size // 4)
        return cls(size, size // 4 * 3)

    def covering(self, start: int, stop: int) -> range:
        """The blocks that give the offsets from `start` to `stop`."""
        return range(start // self.step, -(-stop // self.step))

    def reach(self, stop: int) -> int:
        """Where the block ends that gives the last offset before `stop`."""
        return (stop - 1) // self.step * self.step + self.size


@dataclass(frozen=True)
class Scoring:
    """How scores are scaled, stored and compared."""

    normalize: Normalize = "none"
    is_complex: bool = False
    is_double: bool = False
    absolute: bool = False

    @property
    def real_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64 if self.is_double else np.float32)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(self.real_dtype, np.complex64 if self.is_complex else np.float32)

    def rounded(self, scores: Any) -> Any:
        """Real doubles without the last bits, in which the transforms of equal windows differ."""
        if not self.is_double:
            return scores.astype(np.float32)
        shifted = scores * (2.0**13 + 1)  # Veltkamp's splitting, which keeps 40 bits
        return shifted - (shifted - scores)

    def judged(self, scores: Any) -> Any:
        """What peaks are compared by. A complex score has become its magnitude by now."""
        return abs(scores) if self.absolute else scores
