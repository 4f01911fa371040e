"""Where the records of peaks and best scores go: memory, a .npy file, CSV or JSON."""

import csv
import io
import json
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from gpugrid.data.output_file import OutputFile
from gpugrid.errors import JobError
from gpugrid.operations.common.targets import Target, print_out
from gpugrid.units import GIB, format_size

_RECORDS_PER_WRITE = 2**14
_MOST_KEPT_BYTES = GIB


class KeptRecords(Target):
    """Records in memory, as long as they leave room for the rest."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._parts, self._bytes = [np.empty(0, dtype)], 0
        self._most_bytes = min(_MOST_KEPT_BYTES, psutil.virtual_memory().total // 8)

    def add(self, block: NDArray[Any], first_row: int, first_channel: int = 0) -> None:
        self._parts.append(block)
        self._bytes += block.nbytes
        if self._bytes > self._most_bytes:
            raise JobError(
                f"the peaks take over {format_size(self._most_bytes)} by offset"
                f" {block['offset'][-1]}; raise --threshold or --min-gap, or pass out='FILE.npy'"
            )

    def array(self) -> NDArray[Any]:
        return np.concatenate(self._parts)


class Appender:
    """Appends to a file, after the first `size` bytes, which an earlier run wrote."""

    def __init__(self, file: OutputFile, size: int = 0) -> None:
        self.file, self.size = file, size
        with file.writing():
            os.ftruncate(file.fd, size)

    def write(self, data: bytes) -> None:
        self.file.write(data, self.size)
        self.size += len(data)


class NpyRecords(Target):
    """A .npy file of records."""

    def __init__(self, out: Appender, dtype: np.dtype[Any]) -> None:
        self._out, self._dtype = out, dtype
        if not out.size:
            out.write(self._header(0))

    def add(self, block: NDArray[Any], first_row: int, first_channel: int = 0) -> None:
        self._out.write(block.tobytes())

    def finish(self) -> None:
        count = (self._out.size - len(self._header(0))) // self._dtype.itemsize
        self._out.file.write(self._header(count), 0)

    def _header(self, count: int) -> bytes:
        """NumPy pads it so that its length is the same for any count."""
        header = io.BytesIO()
        fields = {"descr": self._dtype.descr, "fortran_order": False, "shape": (count,)}
        npy_format.write_array_header_1_0(header, fields)
        return header.getvalue()


class TextTable:
    """Records as text: CSV, or a list inside one JSON object. Several inputs may share it."""

    def __init__(
        self,
        write: Callable[[bytes], None] | None = None,
        as_json: bool = False,
        has_begun: bool = False,
    ) -> None:
        self._write, self._as_json, self._has_begun = write or print_out, as_json, has_begun

    def add(self, records: NDArray[Any], input: str | None = None) -> None:
        """With `input`, each record also says that, and has a `time_s` even if it is unknown."""
        for first in range(0, len(records) or 1, _RECORDS_PER_WRITE):
            some = records[first : first + _RECORDS_PER_WRITE]
            columns = {name: some[name].tolist() for name in some.dtype.names or ()}
            columns["score"] = list(map(float, some["score"].astype(str)))  # the shortest digits
            if input is not None:
                columns = {"input": [input] * len(some), **columns}
                columns.setdefault("time_s", [None] * len(some))
            if text := (self._json if self._as_json else self._csv)(columns):
                self._write(text.encode(errors="surrogateescape"))

    def _csv(self, columns: dict[str, list[Any]]) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        if not self._has_begun:
            self._has_begun = True
            writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
        return text.getvalue()

    def _json(self, columns: dict[str, list[Any]]) -> str:
        rows = [
            {
                name: None if isinstance(x, float) and not math.isfinite(x) else x
                for name, x in zip(columns, row, strict=True)
            }
            for row in zip(*columns.values(), strict=True)
        ]
        if not rows:
            return ""
        lead, self._has_begun = ", " if self._has_begun else '{"records": [', True
        return lead + json.dumps(rows)[1:-1]

    def end_json(self, summary: dict[str, Any]) -> None:
        lead = "" if self._has_begun else '{"records": ['
        self._write(f"{lead}], {json.dumps(summary)[1:]}\n".encode())


class TextRecords(Target):
    """One input's records in a TextTable."""

    def __init__(self, table: TextTable, input: str | None = None) -> None:
        self._table, self._input = table, input

    def add(self, block: NDArray[Any], first_row: int, first_channel: int = 0) -> None:
        self._table.add(block, self._input)
