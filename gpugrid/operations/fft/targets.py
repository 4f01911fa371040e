"""The FFT's own outputs: a spectrum as CSV, a picture, and the axes."""

import io
import json
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.output_file import OutputFile
from gpugrid.errors import InputError
from gpugrid.operations.common.targets import Target, print_out
from gpugrid.operations.fft.plan import FftPlan
from gpugrid.operations.fft.plot import Picture, PlotRanges

_TEXT_BINS = 2**16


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
            print_out(text)

    def add(self, block: NDArray[Any], first_row: int, first_channel: int = 0) -> None:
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

    def __init__(self, plan: FftPlan, file: OutputFile, ranges: PlotRanges) -> None:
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
            ranges=ranges,
            caption=plan.caption(),
        )

    def add(self, block: NDArray[Any], first_row: int, first_channel: int = 0) -> None:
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
