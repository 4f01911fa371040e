"""Where result rows go. Each block is (channels, rows, bins)."""

import io
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.data import recycling
from gpugrid.data.buffers import Memory, Sink, as_bytes
from gpugrid.data.file_sink import write_all
from gpugrid.data.output_file import NPY_HEADER_BYTES, OutputFile, npy_header, write_stream
from gpugrid.errors import InputError
from gpugrid.operations.fft.plan import FftPlan
from gpugrid.units import MIB

_TEXT_BINS = 2**16


class Target:
    """One output, which takes the rows in order."""

    def sink(self, shares_memory: bool) -> Sink | None:
        """Where workers may write rows themselves, instead of sending them."""
        return None

    def add(self, block: NDArray[Any], first_row: int) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Complete the contents. A file is committed afterwards."""


class ArrayTarget(Target):
    """An array in memory: a new one, or the caller's."""

    def __init__(self, plan: FftPlan, out: NDArray[Any] | None) -> None:
        assert plan.rows is not None
        shape, dtype = plan.shape(plan.rows), plan.spec.dtype
        self.array = recycling.empty(shape, dtype) if out is None else out
        fits = (self.array.shape, self.array.dtype) == (shape, dtype)
        if not (fits and self.array.flags.c_contiguous and self.array.flags.writeable):
            raise InputError(f"out must be a writable C-contiguous {dtype} array of shape {shape}")
        self._by_channel = self.array.reshape(plan.spec.channels, plan.rows, -1)

    def sink(self, shares_memory: bool) -> Sink | None:
        return Memory(self.array) if shares_memory else None

    def add(self, block: NDArray[Any], first_row: int) -> None:
        self._by_channel[:, first_row : first_row + block.shape[1]] = block


class NpyTarget(Target):
    """A .npy file whose length is known in advance."""

    def __init__(self, plan: FftPlan, file: OutputFile, rows: int) -> None:
        self._spec, self._file, self._rows = plan.spec, file, rows
        file.reserve(self._offset(plan.spec.channels, 0))
        file.write(npy_header(plan.shape(rows), plan.spec.dtype), 0)

    def sink(self, shares_memory: bool) -> Sink:
        return self._file.sink(NPY_HEADER_BYTES)

    def add(self, block: NDArray[Any], first_row: int) -> None:
        for channel, rows in enumerate(block):
            self._file.write(as_bytes(np.ascontiguousarray(rows)), self._offset(channel, first_row))

    def written(self, rows: int) -> Iterator[tuple[NDArray[Any], int]]:
        """The first `rows` rows again, as blocks with their first row."""
        spec = self._spec
        step = max(1, 16 * MIB // spec.frame_bytes)
        for first in range(0, rows, step):
            block = np.empty((spec.channels, min(step, rows - first), spec.bins), spec.dtype)
            for channel, part in enumerate(block):
                os.preadv(self._file.fd, [as_bytes(part).data], self._offset(channel, first))
            yield block, first

    def _offset(self, channel: int, row: int) -> int:
        return NPY_HEADER_BYTES + (channel * self._rows + row) * self._spec.row_bytes


class GrowingNpyTarget(Target):
    """A .npy file for a stream. Channels after the first wait in unnamed files until the end."""

    def __init__(self, plan: FftPlan, file: OutputFile) -> None:
        self._plan, self._file, self._rows = plan, file, 0
        with file.writing():
            folder = os.path.dirname(file.part)
            self._later = [
                tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
                for _ in range(plan.spec.channels - 1)
            ]

    def add(self, block: NDArray[Any], first_row: int) -> None:
        first, *others = (as_bytes(np.ascontiguousarray(rows)) for rows in block)
        offset = first_row * self._plan.spec.row_bytes
        self._file.write(first, NPY_HEADER_BYTES + offset)
        with self._file.writing():
            for spool, data in zip(self._later, others, strict=True):
                write_all(spool.fileno(), data, offset)
        self._rows = first_row + block.shape[1]

    def finish(self) -> None:
        plan, file = self._plan, self._file
        size = self._rows * plan.spec.row_bytes
        with file.writing():
            for channel, spool in enumerate(self._later, 1):
                with spool:
                    for start in range(0, size, 16 * MIB):
                        data = os.pread(spool.fileno(), min(16 * MIB, size - start), start)
                        file.write(data, NPY_HEADER_BYTES + channel * size + start)
            os.ftruncate(file.fd, NPY_HEADER_BYTES + plan.spec.channels * size)
        file.write(npy_header(plan.shape(self._rows), plan.spec.dtype), 0)


class RawTarget(Target):
    """Bare rows as they finish. The channels of one frame are neighbours."""

    def __init__(self, name: str, fd: int) -> None:
        self._name, self._fd = name, fd

    def add(self, block: NDArray[Any], first_row: int) -> None:
        write_stream(self._name, self._fd, as_bytes(np.ascontiguousarray(block.swapaxes(0, 1))))


class CsvTarget(Target):
    """One reduced spectrum, a line for each bin. Without a file, on standard output."""

    def __init__(self, plan: FftPlan, file: OutputFile | None) -> None:
        if not plan.is_one_row:
            raise InputError("CSV holds one spectrum; pass --output mean or max, or write .npy")
        self._plan, self._file = plan, file

    def _write(self, text: str) -> None:
        if self._file:
            self._file.write(text.encode())
        else:
            write_stream("standard output", sys.stdout.fileno(), text.encode())

    def add(self, block: NDArray[Any], first_row: int) -> None:
        plan, spectra = self._plan, block[:, 0]
        axis = "frequency_hz" if plan.layout.rate_hz else "cycles_per_sample"
        name = "power_db" if plan.spec.db else "power"
        names = [name] if len(spectra) == 1 else [f"{name}_{k}" for k in range(len(spectra))]
        self._write(",".join([axis, *names]) + "\n")
        frequencies = plan.frequencies_hz()
        formats = ["%.15g", *["%.17g" if plan.spec.format.is_double else "%.9g"] * len(spectra)]
        for start in range(0, plan.spec.bins, _TEXT_BINS):
            part, text = slice(start, start + _TEXT_BINS), io.StringIO()
            np.savetxt(text, np.column_stack([frequencies[part], *spectra[:, part]]), formats, ",")
            self._write(text.getvalue())


class PlotTarget(Target):
    """A picture of the spectrum or waterfall."""

    def __init__(self, plan: FftPlan, file: OutputFile) -> None:
        from gpugrid.operations.fft.plot import Picture  # late: Matplotlib is slow to load

        self._spec, self._file = plan.spec, file
        axes = plan.axes()
        self._picture = Picture(
            frequencies_hz=axes["frequencies_hz"],
            rows=plan.rows,
            row_seconds=axes["row_s"],
            start_seconds=axes["start_s"] or 0.0,
            channels=plan.spec.channels,
            title=os.path.basename(plan.name),
            unit="dB/Hz" if plan.scaling == "density" else "dB",
            has_rate=plan.layout.rate_hz is not None,
        )

    def add(self, block: NDArray[Any], first_row: int) -> None:
        with np.errstate(all="ignore"):
            if not self._spec.power:
                block = block.real**2 + block.imag**2
            self._picture.add(10 ** (block / 10) if self._spec.db else block)

    def finish(self) -> None:
        image = io.BytesIO()
        self._picture.save(image)
        self._file.write(image.getvalue())


def write_axes(plan: FftPlan, file: OutputFile) -> None:
    axes = plan.axes()
    frequencies = axes.pop("frequencies_hz")
    file.write(json.dumps({"version": 1, **axes})[:-1].encode() + b', "frequencies_hz": [')
    for start in range(0, frequencies.size, _TEXT_BINS):  # as one list, 2^24 floats take 1 GB
        numbers = json.dumps(frequencies[start : start + _TEXT_BINS].tolist())[1:-1]
        file.write((", " * bool(start) + numbers).encode())
    file.write(b"]}\n")
