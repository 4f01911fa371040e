"""Search on a GPU."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gpugrid.data.buffers import Bytes, Memory
from gpugrid.operations.search.query import Candidates, Keys, Patterns, Query
from gpugrid.operations.search.tables import for_device
from gpugrid.pipeline.cuda import kernel
from gpugrid.pipeline.lane import Lane
from gpugrid.units import MIB

_SOURCE = Path(__file__).with_name("search.cu")
_WARP, _BLOCK_WARPS, _MAX_BLOCKS = 32, 8, 512
_CHUNK_BYTES = 64 * MIB
_MOST_STEPS = 2**36  # in one kernel, which a desktop's watchdog ends after a few seconds
_COUNT_BYTES, _FEW_HITS = 8, 2047


class CudaScanner:
    """Finds values or patterns with the kernels of search.cu."""

    def __init__(self, query: Query, lane: Lane) -> None:
        self.largest_chunk_bytes = min(_CHUNK_BYTES, _MOST_STEPS // _worst_steps(query))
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
        counts, result, landed = lane.kept("search", lambda: _buffers(lane))
        shape = (blocks,), (_WARP * _BLOCK_WARPS,)
        numbers = map(np.uint32, (first, step, total, tile_size))
        arguments = data, np.uint32(data.size), listed, *numbers, self._table, counts
        # A few hits come back with their count, which saves waiting for the device twice.
        room = min(most, _FEW_HITS)
        self._count(*shape, arguments)
        self._write(*shape, (*arguments, result, np.uint32(room)))
        lane.stream.download(landed[: _COUNT_BYTES + 8 * room], result)
        lane.wait()

        def fill(keys: Keys) -> None:
            if keys.size <= room:
                keys[:] = landed[_COUNT_BYTES:].view(keys.dtype)[: keys.size]
            else:
                larger = lane.xp.empty(_COUNT_BYTES + keys.nbytes, np.uint8)
                self._write(*shape, (*arguments, larger, np.uint32(keys.size)))
                lane.download(larger[_COUNT_BYTES:], Memory(keys), 0)
            if keys.itemsize == 8 and (keys[1:] < keys[:-1]).any():
                keys.sort()

        return int(landed.view(np.uint64)[0]), fill


def _worst_steps(query: Query) -> int:
    """Roughly, for one position. Patterns with wildcards may have to be tried one by one."""
    if isinstance(query, Patterns):
        return query.longest + 8 * min(len(query), query.masks.count(0))
    return 8 * query.condition.size


def _buffers(lane: Lane) -> tuple[Any, Any, Bytes]:
    """A count for each warp, and what write_hits makes of a few hits: on the device, and here."""
    counts, size = (
        lane.xp.empty(_MAX_BLOCKS * _BLOCK_WARPS, np.uint32),
        _COUNT_BYTES + 8 * _FEW_HITS,
    )
    return counts, lane.xp.empty(size, np.uint8), lane.device.pinned(size)
