"""Search on a GPU."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gpugrid.buffers import Memory
from gpugrid.ops.search.query import Candidates, Keys, Query, key_dtype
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
        self._dtype = key_dtype(query)

    def scan(
        self, lane: Lane, data: Any, candidates: Candidates, most: int
    ) -> tuple[int, Callable[[int], Keys]]:
        total = len(candidates)
        if isinstance(candidates, range):
            # A step beyond the chunk is never taken, and may not fit in 32 bits.
            listed, first, step = np.uint64(0), candidates.start, min(candidates.step, data.size)
        else:
            listed, first, step = lane.upload(Memory(candidates), 0, candidates.nbytes), 0, 0
        blocks = min(math.ceil(total / (_WARP * _BLOCK_WARPS)), _MAX_BLOCKS)
        tile_size = _WARP * math.ceil(total / (blocks * _BLOCK_WARPS * _WARP))
        counts = lane.xp.empty(blocks * _BLOCK_WARPS, np.uint32)
        shape = (blocks,), (_WARP * _BLOCK_WARPS,)
        numbers = map(np.uint32, (first, step, total, tile_size))
        arguments = data, np.uint32(data.size), listed, *numbers, self._table, counts
        self._count(*shape, arguments)

        def first_hits(count: int) -> Keys:
            hits = lane.xp.empty(count, self._dtype)
            self._write(*shape, (*arguments, hits, np.uint32(count)))
            keys: Keys = lane.fetch(hits)
            if keys.itemsize == 8 and (keys[1:] < keys[:-1]).any():
                keys.sort()
            return keys

        return int(lane.fetch(counts).sum(dtype=np.uint64)), first_hits
