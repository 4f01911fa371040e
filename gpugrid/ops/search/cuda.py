"""Search on a GPU."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gpugrid.buffers import Bytes, Memory
from gpugrid.ops.search.query import Candidates, Keys, Query
from gpugrid.ops.search.tables import for_device
from gpugrid.pipeline.cuda import kernel
from gpugrid.pipeline.lane import Lane

_SOURCE = Path(__file__).with_name("search.cu")
_WARP, _BLOCK_WARPS, _MAX_BLOCKS = 32, 8, 512


class CudaScanner:
    piece_bytes = None

    def __init__(self, query: Query, lane: Lane) -> None:
        macros, table = for_device(query)
        self._count = kernel(_SOURCE, "count_hits", macros)
        self._write = kernel(_SOURCE, "write_hits", macros)
        self._table = lane.upload(Memory(np.frombuffer(table, np.uint8)), 0, len(table))

    def scan(
        self, lane: Lane, data: Any, candidates: Candidates, most: int
    ) -> tuple[int, Callable[[Keys], None]]:
        total = len(candidates)
        if isinstance(candidates, range):
            # A step beyond the chunk is never taken, and may not fit in 32 bits.
            listed, first, step = np.uint64(0), candidates.start, min(candidates.step, data.size)
        else:
            listed, first, step = lane.upload(Memory(candidates), 0, candidates.nbytes), 0, 0
        blocks = min(math.ceil(total / (_WARP * _BLOCK_WARPS)), _MAX_BLOCKS)
        tile_size = _WARP * math.ceil(total / (blocks * _BLOCK_WARPS * _WARP))
        counts, landed = lane.kept("hit counts", lambda: _count_buffers(lane))
        shape = (blocks,), (_WARP * _BLOCK_WARPS,)
        numbers = map(np.uint32, (first, step, total, tile_size))
        arguments = data, np.uint32(data.size), listed, *numbers, self._table, counts
        self._count(*shape, arguments)
        lane.stream.download(landed, counts)
        lane.wait()

        def fill(keys: Keys) -> None:
            hits = lane.xp.empty(keys.size, keys.dtype)
            self._write(*shape, (*arguments, hits, np.uint32(keys.size)))
            lane.download(hits, Memory(keys), 0)
            if keys.itemsize == 8 and (keys[1:] < keys[:-1]).any():
                keys.sort()

        return int(landed.view(np.uint32)[: blocks * _BLOCK_WARPS].sum(dtype=np.uint64)), fill


def _count_buffers(lane: Lane) -> tuple[Any, Bytes]:
    """A count for each warp, on the device and on the host."""
    size = 4 * _MAX_BLOCKS * _BLOCK_WARPS
    return lane.xp.empty(size, np.uint8), lane.device.pinned(size)
