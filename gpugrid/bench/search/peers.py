"""Other ways to do what the benchmark does. Each search returns ascending byte offsets."""

import os
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.buffers import Bytes
from gpugrid.data.files import FileSource
from gpugrid.errors import JobError
from gpugrid.pipeline.cuda import load_cupy
from gpugrid.units import MIB

_PIECE_BYTES = 4 * MIB


def numpy_fifths(values: NDArray[np.int32]) -> NDArray[np.int64]:
    return np.flatnonzero(values % 5 == 0) * 4


def cupy_fifths(values: NDArray[np.int32]) -> NDArray[np.int64]:
    cupy = load_cupy()
    offsets: NDArray[np.int64] = (cupy.flatnonzero(cupy.asarray(values) % 5 == 0) * 4).get()
    return offsets


def read_into(buffers: Sequence[Bytes], pool: Executor, path: Path) -> None:
    """Read the file and do nothing with it, with a thread for each buffer."""
    source, step = FileSource(path), buffers[0].size
    starts = iter(range(0, source.size, step))

    def read(buffer: Bytes) -> None:
        for start in starts:
            source.read_into(start, buffer[: source.size - start])

    list(pool.map(read, buffers))


def ripgrep(words: Sequence[bytes], path: Path) -> NDArray[np.int64]:
    """It uses one thread for one file."""
    command = ["rg", "--no-config", "--text", "--fixed-strings", "--byte-offset", "--only-matching"]
    command += ["--no-line-number", "--encoding=none", "--file=-", "--", str(path)]
    done = subprocess.run(command, input=b"\n".join(words), capture_output=True)
    if done.returncode > 1:
        raise JobError(f"ripgrep failed: {done.stderr.decode(errors='replace').strip()}")
    return np.array([int(line.split(b":")[0]) for line in done.stdout.splitlines()], np.int64)


def aho_corasick(words: Sequence[bytes], pool: Executor) -> Callable[[Path], NDArray[np.int64]]:
    """ahocorasick_rs with its fastest automaton, on pieces of the file in the pool's threads."""
    from ahocorasick_rs import BytesAhoCorasick, Implementation

    automaton = BytesAhoCorasick(words, implementation=Implementation.DFA)
    reach = max(map(len, words))

    def search(path: Path) -> NDArray[np.int64]:
        def piece(start: int) -> list[int]:
            data = os.pread(file.fileno(), _PIECE_BYTES + reach, start)
            hits = automaton.find_matches_as_indexes(data, overlapping=True)
            return sorted(start + at for _, at, _ in hits if at < _PIECE_BYTES)

        with open(path, "rb") as file:
            pieces = pool.map(piece, range(0, path.stat().st_size, _PIECE_BYTES))
            return np.array([offset for offsets in pieces for offset in offsets], np.int64)

    return search
