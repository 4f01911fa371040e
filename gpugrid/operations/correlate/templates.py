"""Templates as they travel in a task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.blobs import Blob
from gpugrid.data.buffers import Memory, Source
from gpugrid.operations.correlate.spec import Blocking
from gpugrid.pipeline.lane import Lane


@dataclass(frozen=True)
class TemplateGroup:
    """Templates that are scored against the same blocks, stored as rows padded with zeros."""

    source: Source | Blob
    offset: int
    dtype: str
    width: int  # of a row, in samples
    numbers: NDArray[np.int64]  # their places in the bank
    lengths: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def blocking(self) -> Blocking:
        return Blocking.for_length(self.width)

    @property
    def row_bytes(self) -> int:
        return self.width * np.dtype(self.dtype).itemsize

    def split(self, most: int) -> list["TemplateGroup"]:
        """Groups of `most` templates at most."""
        return [
            replace(
                self,
                offset=self.offset + first * self.row_bytes,
                numbers=self.numbers[first : first + most],
                lengths=self.lengths[first : first + most],
            )
            for first in range(0, len(self), most)
        ]

    def upload(self, lane: Lane, fetch: Callable[[Blob], memoryview]) -> Any:
        source = self.source
        if isinstance(source, Blob):
            source = Memory(np.frombuffer(fetch(source), np.uint8))
        return lane.upload(source, self.offset, len(self) * self.row_bytes)
