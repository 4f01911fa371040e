"""Times each case at each size, after checking every contender's offsets."""

import contextlib
import importlib.util
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from gpugrid.bench.local_pool import GPUGRID
from gpugrid.bench.report import Figure, seconds
from gpugrid.bench.search import peers
from gpugrid.bench.search.noise import MB, Noise
from gpugrid.errors import JobError
from gpugrid.grid import Grid
from gpugrid.pipeline.cuda import CudaDevice
from gpugrid.pipeline.engine import usable_cores
from gpugrid.units import MIB

_WORDS = 1000
_READ_BYTES = 4 * MIB  # the best size for threads that read from Python
_TARGETS_FROM_BYTES = 400 * MB
_MEMORY_PER_BYTE = 2.8  # the array, the cached file, and a fifth of the values as offsets
_MOST_RUNS, _ENOUGH_S, _SLOW_S = 15, 0.3, 2.0


class Peer(NamedTuple):
    """Another tool that does the same search, and our target against it."""

    name: str
    action: Callable[[], Any]  # returns offsets, or None if it does not search
    at_least: float | None = None
    needs_warming: bool = False


@dataclass(frozen=True)
class Case:
    """One search, with its right answer and its peers."""

    name: str
    search: Callable[[Grid], NDArray[np.int64]]
    in_block: NDArray[np.int64]  # the right offsets in one block of the noise
    peers: Sequence[Peer]


def run(sizes: Sequence[int], folder: Path | None) -> Iterator[Figure | str]:
    with contextlib.ExitStack() as stack:
        gpu, cpu = (stack.enter_context(Grid("local", device=name)) for name in ("gpu", "cpu"))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpugrid-", dir=folder))
        pool = stack.enter_context(ThreadPoolExecutor(usable_cores()))
        device, noise = CudaDevice(), Noise(Path(scratch, "noise"), _WORDS)
        yield f"{device.model}, {usable_cores()} cores"
        cases = yield from _cases(noise, device, pool)
        timer = _Timer(noise)
        sizes = sorted({max(size // MB, 1) * MB for size in sizes})
        for size in sizes:
            memory = psutil.virtual_memory().available + noise.size
            if size > min(memory / _MEMORY_PER_BYTE, shutil.disk_usage(scratch).free + noise.size):
                yield f"{_label(size)}: left out, for lack of memory or of room in {scratch}"
                continue
            noise.grow_to(size)
            for case in cases:
                on_device = Peer("gpugrid", partial(case.search, gpu), needs_warming=True)
                ours = timer.gbps(case, on_device, least_runs=3)
                on_host = Peer("our CPU back end", partial(case.search, cpu), needs_warming=True)
                for peer in (*case.peers, on_host):
                    name, theirs = timer.capped(case, peer)
                    target = peer.at_least if size >= _TARGETS_FROM_BYTES else None
                    yield Figure(f"{case.name}, {_label(size)}", ours, "GB/s", name, theirs, target)
            if size not in (sizes[0], sizes[-1]):
                continue
            on_gpu, on_cpu = (_command_seconds(noise, name) for name in ("gpu", "cpu"))
            yield Figure(f"the whole command, {_label(size)}", on_gpu, "s", "--device cpu", on_cpu)


def _cases(noise: Noise, device: CudaDevice, pool: Executor) -> Generator[str, None, list[Case]]:
    """Yields a line for each peer that is not installed."""
    path, words = noise.path, noise.words
    buffers = [device.pinned(_READ_BYTES) for _ in range(usable_cores())]
    on_values = [
        Peer("CuPy", lambda: peers.cupy_fifths(noise.values), 3, needs_warming=True),
        Peer("NumPy", lambda: peers.numpy_fifths(noise.values), 20),
    ]
    on_one = [Peer("reading alone", partial(peers.read_into, buffers, pool, path), 0.8)]
    on_many = []
    if shutil.which("rg"):
        on_one.append(Peer("ripgrep", partial(peers.ripgrep, words[:1], path), 3))
        on_many.append(Peer("ripgrep", partial(peers.ripgrep, words, path), 10))
    else:
        yield "install ripgrep to compare with it"
    if importlib.util.find_spec("ahocorasick_rs"):
        on_many.append(Peer("Aho-Corasick", partial(peers.aho_corasick(words, pool), path), 10))
    else:
        yield "install ahocorasick-rs to compare with it"
    return [
        Case(
            "v % 5 == 0",
            lambda grid: grid.search(noise.values, where="v % 5 == 0"),
            noise.fifth_offsets,
            on_values,
        ),
        Case("one pattern", lambda g: g.search(path, words[0]), noise.word_offsets[:1], on_one),
        Case("1,000 patterns", lambda g: g.search(path, words)[:, 0], noise.word_offsets, on_many),
    ]


class _Timer:
    def __init__(self, noise: Noise) -> None:
        self._noise = noise
        self._last: dict[tuple[str, str], tuple[int, float]] = {}  # a peer's size and rate

    def gbps(self, case: Case, peer: Peer, least_runs: int = 1) -> float:
        """The median rate. The first run is checked, and counts only where one is enough."""
        began = time.perf_counter()
        found = peer.action()
        first_s = time.perf_counter() - began
        if found is not None:
            self._noise.check(peer.name, found, case.in_block)
        del found
        times = [first_s] if first_s > _SLOW_S / 2 and not peer.needs_warming else []
        while len(times) < least_runs or (len(times) < _MOST_RUNS and sum(times) < _ENOUGH_S):
            times.append(seconds(peer.action))
        return self._noise.size / statistics.median(times) / 1e9

    def capped(self, case: Case, peer: Peer) -> tuple[str, float]:
        """A peer that would be slow, or run out of memory, keeps its rate at the last size."""
        key, size = (case.name, peer.name), self._noise.size
        last_size, rate = self._last.get(key, (0, 0.0))
        if last_size < _TARGETS_FROM_BYTES or size / rate / 1e9 < _SLOW_S:
            try:
                self._last[key] = size, self.gbps(case, peer)
                return peer.name, self._last[key][1]
            except MemoryError:
                if not last_size:
                    raise JobError(f"{peer.name} ran out of memory; add a smaller --size") from None
        return f"{peer.name} at {_label(last_size)}", rate


def _command_seconds(noise: Noise, device: str) -> float:
    """One pattern, from the start of the process to its end."""
    command = [*GPUGRID, "submit", "search", str(noise.path), "--scheduler=local"]
    command += [f"--device={device}", f"--text={noise.words[0].decode()}"]

    def search() -> None:
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode > 1:
            raise JobError(f"the command failed: {done.stderr.strip()}")
        found = np.array(done.stdout.split(), np.int64)
        noise.check("the command", found, noise.word_offsets[:1])

    return seconds(search)


def _label(size: int) -> str:
    return f"{size / 1e9:g} GB" if size >= 1e9 else f"{size // MB} MB"
