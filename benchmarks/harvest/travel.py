"""A program's save on its way to the head, and back after an eviction, over a gigabit link."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.saves import wait_for_save
from gpugrid.bench.network.lab import Lab
from gpugrid.bench.report import Figure
from gpugrid.errors import JobError
from gpugrid.units import format_size

_BITS_PER_S, _ROUND_TRIP_S = 1e9, 0.01
_PATIENCE_S = 600
# Each attempt prints when it had the whole file, and the file's checksum.
_PROGRAM = """
import os, pathlib, sys, time, zlib

state = pathlib.Path("state")
if is_first := not state.exists():
    state.write_bytes(os.urandom(int(sys.argv[1])))
print(time.time(), zlib.crc32(state.read_bytes()))
time.sleep(10**6) if is_first else state.unlink()
"""


def run(size_bytes: int) -> Iterator[Figure]:
    """It needs root."""
    with Lab(["desk"], _BITS_PER_S, _ROUND_TRIP_S) as lab, lab.grid(environment="none") as grid:
        (project := lab.pool.folder / "project").mkdir()
        with contextlib.chdir(project):
            Path("save.py").write_text(_PROGRAM)
            job: Any = grid.run(["python", "save.py", size_bytes], checkpoint="state")
        wait_for_save(job, _PATIENCE_S, every_s=0.05)
        saved_at, (written_at, written) = time.time(), job.logs().split()[-2:]
        desk = lab.pool.agents["desk"]
        first_worker = desk.worker_pid()
        desk.evict()
        desk.worker_pid(other_than=first_worker)
        joined_at = time.time()
        if job.wait() != "done" or job.logs().split()[-1] != written:
            raise JobError(f"the save came back changed: {job.logs()[-300:]}")
        back_s = float(job.logs().split()[-2]) - joined_at
    there = f"a save of {format_size(size_bytes)}, to the head", saved_at - float(written_at)
    for case, seconds in there, ("  and back, to the program's start", back_s):
        yield Figure(case, size_bytes / 1e6 / seconds, "MB/s", "the link", _BITS_PER_S / 8e6)
