"""`gpugrid bench slow-reader`: each process's memory while an endless job is read slowly.

The input is ready at once, so anything that ran ahead without a bound would pile up.
"""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil

from gpugrid.bench.local_pool import LocalPool, scratch_pool
from gpugrid.grid import Grid
from gpugrid.units import MIB

BLOCK_BYTES = 4 * MIB


def measure(
    pool: LocalPool, grid: Grid, job: str, blocks: int, pause_s: float
) -> tuple[list[int], dict[str, list[int]]]:
    """After each block: how many blocks were read ahead, and each process's resident bytes."""
    block, taken = np.ones(BLOCK_BYTES // 8, np.complex64), itertools.count(1)
    supplied = 0

    def source() -> Iterator[Any]:
        nonlocal supplied
        while supplied := next(taken):
            yield block

    processes = {"client": psutil.Process(), "scheduler": psutil.Process(pool.scheduler.pid)}
    processes |= {name: psutil.Process(agent.worker_pid()) for name, agent in pool.agents.items()}
    if job == "fft_stream":
        results: Any = grid.fft_stream(source(), 1024, chunk=BLOCK_BYTES)
    else:
        results = grid.map(lambda x: x * 2, source())
    ahead, resident, read_bytes = [], defaultdict(list), 0
    with contextlib.closing(results):
        while read_bytes < blocks * BLOCK_BYTES:
            read_bytes += next(results).nbytes
            time.sleep(pause_s)
            ahead.append(supplied - read_bytes // BLOCK_BYTES)
            for name, process in processes.items():
                resident[name].append(process.memory_info().rss)
    return ahead, resident


def run(blocks: int = 600) -> Iterator[str]:
    yield f"{blocks} blocks of {BLOCK_BYTES // MIB} MiB; peak resident MiB in each quarter"
    for job in ("fft_stream", "map"):
        with scratch_pool("worker a", "worker b") as pool, Grid(pool.address) as grid:
            ahead, resident = measure(pool, grid, job, blocks, pause_s=0.15)
        yield f"{job}: at most {max(ahead)} blocks ahead of the reader"
        for name, series in resident.items():
            peaks = [part.max() / MIB for part in np.array_split(np.array(series), 4)]
            cells = "".join(f"{peak:>7.0f}" for peak in peaks)
            yield f"  {name:<10}{cells}   last / second: {peaks[3] / peaks[1]:.2f}"
