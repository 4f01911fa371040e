"""Memory for large results, reused for a moment after the caller has dropped them.

The kernel zeroes each new page, which on many machines is slower than the link. A program that
calls the grid in a loop need pay for that only in its first rounds.
"""

import math
import threading
import time
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpugrid.data.buffers import Bytes
from gpugrid.units import MIB


class Recycler:
    """Hands out arrays, and takes their memory back once they are dropped."""

    def __init__(self, keep_s: float = 2.0, least_bytes: int = 32 * MIB) -> None:
        """In one thread, malloc reuses blocks of up to 32 MiB by itself."""
        self._keep_s, self._least_bytes = keep_s, least_bytes
        # Finalisers run in any thread at any point, so they only append to this, without a lock.
        self._returned: deque[tuple[Bytes, float]] = deque()
        self._spare: list[tuple[Bytes, float]] = []
        self._lent = 0
        self._lock = threading.Lock()
        self._is_sweeping = False

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """As numpy.empty, except that a large array does not own its memory."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < self._least_bytes:
            return np.empty(shape, dtype)
        with self._lock:
            block = self._take(size)
            self._lent += 1
            if not self._is_sweeping:
                self._is_sweeping = True
                threading.Thread(target=self._sweep, name="gpugrid-recycler", daemon=True).start()
        # Every view of this array keeps it alive, as the memoryview hides the block from NumPy.
        array = np.frombuffer(block.data[:size], dtype)
        weakref.finalize(array, lambda: self._returned.append((block, time.monotonic())))
        return array.reshape(shape)

    def _take(self, size: int) -> Bytes:
        self._collect()
        self._spare.sort(key=lambda entry: entry[0].size)
        for index, (block, _) in enumerate(self._spare):
            if size <= block.size <= size * 5 // 4:
                return self._spare.pop(index)[0]
        freed = 0
        while self._spare and freed < size:  # so that spares never raise the peak
            freed += self._spare.pop()[0].size
        return np.empty(size, np.uint8)

    def _collect(self) -> None:
        while self._returned:
            self._spare.append(self._returned.popleft())
            self._lent -= 1

    def _sweep(self) -> None:
        while True:
            time.sleep(self._keep_s / 2)
            with self._lock:
                self._collect()
                oldest = time.monotonic() - self._keep_s
                self._spare = [entry for entry in self._spare if entry[1] > oldest]
                if not (self._lent or self._spare):
                    self._is_sweeping = False
                    return


empty = Recycler().empty
