"""The benchmark's input: a block of noise with words planted in it, repeated."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpugrid.errors import JobError

MB = 10**6
_PERIOD_BYTES = 61 * MB  # which no chunk size shares
_SLOT_BYTES = 1000  # a word stays inside one, so an input of whole megabytes cuts none


class Noise:
    """The input, both as an array and as a cached file. Each of `words` is there once in 61 MB."""

    def __init__(self, path: Path, words: int) -> None:
        rng = np.random.default_rng(0)
        self.path, self.size = path, 0
        self.values: NDArray[np.int32] = np.empty(0, np.int32)
        self._block = np.frombuffer(rng.bytes(_PERIOD_BYTES), np.uint8).copy()
        letters = [rng.integers(97, 123, n, np.uint8) for n in rng.integers(8, 17, words)]
        self.words = [word.tobytes() for word in letters]
        slots = np.sort(rng.choice(_PERIOD_BYTES // _SLOT_BYTES, words, replace=False))
        self.word_offsets = slots * _SLOT_BYTES + rng.integers(_SLOT_BYTES // 2, size=words)
        for offset, word in zip(self.word_offsets, letters, strict=True):
            self._block[offset : offset + word.size] = word
        self.fifth_offsets = 4 * np.flatnonzero(self._block.view(np.int32) % 5 == 0)

    def grow_to(self, size: int) -> None:
        self.values = np.empty(size // 4, np.int32)
        data = self.values.view(np.uint8)

        def fill(start: int) -> None:
            data[start : start + _PERIOD_BYTES] = self._block[: size - start]

        with open(self.path, "ab") as file, ThreadPoolExecutor() as pool:
            filled = pool.map(fill, range(0, size, _PERIOD_BYTES))
            while (at := file.tell()) < size:
                file.write(self._block[at % _PERIOD_BYTES :][: size - at].data)
                file.flush()
            os.fsync(file.fileno())  # or the writing would go on during the timings
            list(filled)
        self.size = size

    def check(self, who: str, found: NDArray[np.int64], in_block: NDArray[np.int64]) -> None:
        """Compare the number of offsets, and those in the first and last two blocks."""
        starts = range(0, self.size, _PERIOD_BYTES)
        counts = np.searchsorted(in_block, self.size - np.array(starts))
        edges = np.cumsum([0, *counts])
        is_right = len(found) == edges[-1] and all(
            np.array_equal(found[edges[i] : edges[i + 1]], starts[i] + in_block[: counts[i]])
            for i in {0, max(len(starts) - 2, 0), len(starts) - 1}
        )
        if not is_right:
            raise JobError(f"{who} found the wrong offsets, so its time means nothing")
