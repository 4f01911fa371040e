"""Measures the copy rates that the ordering model needs, on the path that the copies take."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import as_completed
from typing import Any

import numpy as np

from gpugrid.pipeline.copies import Copies, CopyPiece, Stored, plan_download, plan_upload
from gpugrid.pipeline.engine import Engine
from gpugrid.pipeline.ordering import Link
from gpugrid.units import MIB

_PINNED_BYTES = 32 * MIB
_STAGED_BYTES = 128 * MIB
# Waking the lanes takes half a millisecond, so a shorter pinned run reads up to a fifth too low.
_PINNED_RUN_S = 0.02
_RUNS = 3  # the first also pins the buffers
_LEAST_SHARE = 0.1  # of its own rate; less is noise


def measure_link(engine: Engine, pinned: bool) -> Link:
    """For arrays in pinned memory, or for those that the CPU copies through pinned buffers."""
    size = min(_PINNED_BYTES if pinned else _STAGED_BYTES, engine.device.memory_bytes // 16)
    allocate: Any = engine.device.pinned if pinned else lambda size: np.empty(size, np.uint8)
    sent, received = allocate(size), allocate(size)
    sent.fill(1)
    up = plan_upload(engine, [Stored.of(sent)])[1]
    repeats = 1
    if pinned:
        repeats = math.ceil(_PINNED_RUN_S / min(_seconds(engine, up)[0] for _ in range(_RUNS)))
    up *= repeats
    on_device = engine.xp.empty(size, np.uint8)

    def down() -> list[CopyPiece]:
        # Results go to new memory, whose page faults are a large part of the cost.
        host = received if pinned else allocate(size)
        return plan_download(engine, [on_device], lambda *_: host)[1] * repeats

    runs = [
        (*_seconds(engine, up), *_seconds(engine, down()), _seconds(engine, up, down()))
        for _ in range(_RUNS)
    ]
    up_s, down_s, both = zip(*runs, strict=True)
    return rates(repeats * size, (min(up_s), min(down_s)), min(both, key=max))


def rates(size: int, alone_s: Sequence[float], together_s: Sequence[float]) -> Link:
    """From the seconds that `size` bytes took up and down: each alone, then started together.

    The directions seldom share the link evenly, and the one that loses decides the best order.
    """
    shared_s, shared = min(together_s), []
    for needed_s, ended_s in zip(alone_s, together_s, strict=True):
        done_s = needed_s - (ended_s - shared_s)  # the rest it did alone
        shared.append(size / needed_s * min(max(done_s / shared_s, _LEAST_SHARE), 1.0))
    return Link(size / alone_s[0], size / alone_s[1], *shared)


def _seconds(engine: Engine, *directions: Sequence[CopyPiece]) -> list[float]:
    began = time.perf_counter()
    transfers = [Copies(engine).add(pieces) for pieces in directions]
    ended = {transfer: time.perf_counter() - began for transfer in as_completed(transfers)}
    for transfer in transfers:
        transfer.result()
    return [ended[transfer] for transfer in transfers]
