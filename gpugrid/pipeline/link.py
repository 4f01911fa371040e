"""Measures the copy rates that the ordering model needs, on the path that the copies take."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any

import numpy as np

from gpugrid.pipeline.copies import Copies, Piece, Stored, plan_download, plan_upload
from gpugrid.pipeline.engine import Engine
from gpugrid.pipeline.ordering import Link
from gpugrid.units import MIB

_PINNED_BYTES = 32 * MIB
_STAGED_BYTES = 128 * MIB
# Waking the lanes takes half a millisecond, so a shorter pinned run reads up to a fifth too low.
_PINNED_RUN_S = 0.02
_RUNS = 3  # the first also pins the buffers


def measure_link(engine: Engine, pinned: bool) -> Link:
    """For arrays in pinned memory, or for those that the CPU copies through pinned buffers."""
    size = min(_PINNED_BYTES if pinned else _STAGED_BYTES, engine.device.memory_bytes // 16)
    allocate: Any = engine.device.pinned if pinned else lambda size: np.empty(size, np.uint8)
    sent, received = allocate(size), allocate(size)
    sent.fill(1)
    up = plan_upload(engine, [Stored.of(sent)])[1]
    repeats = 1
    if pinned:
        repeats = math.ceil(_PINNED_RUN_S / min(_seconds(engine, up) for _ in range(_RUNS)))
    up *= repeats
    on_device = engine.xp.empty(size, np.uint8)

    def down() -> list[Piece]:
        # Results go to new memory, whose page faults are a large part of the cost.
        host = received if pinned else allocate(size)
        return plan_download(engine, [on_device], lambda *_: host)[1] * repeats

    runs = [
        (_seconds(engine, up), _seconds(engine, down()), _seconds(engine, up, down()))
        for _ in range(_RUNS)
    ]
    up_s, down_s, both_s = map(min, zip(*runs, strict=True))
    # Both lose the same part of their rate until the faster ends; the other goes on alone.
    slowdown = max(1.0, (both_s - abs(up_s - down_s)) / min(up_s, down_s))
    upload, download = repeats * size / up_s, repeats * size / down_s
    return Link(upload, download, upload / slowdown, download / slowdown)


def _seconds(engine: Engine, *directions: Sequence[Piece]) -> float:
    began = time.perf_counter()
    transfers = [Copies(engine).add(pieces) for pieces in directions]
    wait(transfers)
    for transfer in transfers:
        transfer.result()
    return time.perf_counter() - began
