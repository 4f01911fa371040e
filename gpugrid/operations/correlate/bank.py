"""A bank of templates as users give it: read, checked, and sorted into groups."""

import functools
import hashlib
import os
import uuid
from collections import defaultdict
from collections.abc import Iterator, ValuesView
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.blobs import Blob
from gpugrid.data.buffers import Memory
from gpugrid.errors import InputError
from gpugrid.operations.common.decoding import decode
from gpugrid.operations.common.numbers import holds_numbers, load_arrays
from gpugrid.operations.correlate.spec import MAX_TEMPLATE_SAMPLES, Blocking
from gpugrid.operations.correlate.templates import TemplateGroup
from gpugrid.pipeline.engine import usable_cores
from gpugrid.readers.formats import format_name
from gpugrid.readers.names import hints_in
from gpugrid.readers.opening import open_recording
from gpugrid.readers.paths import expand, is_in_set
from gpugrid.readers.recording import Recording
from gpugrid.units import MIB

_BLOB_BYTES = 32 * MIB  # what travels and is cached as one
_THREAD_BYTES = 8 * MIB  # that are worth a thread to check


@dataclass(frozen=True)
class _Table:
    """Templates of about one length, as rows padded with zeros."""

    rows: NDArray[Any]
    numbers: NDArray[np.int64]  # their places in the bank
    lengths: NDArray[np.int64]


@dataclass(eq=False)
class Bank:
    """Templates in the order given. Each of `arrays` holds some of one length, as its rows."""

    arrays: list[NDArray[Any]]
    is_single: bool  # it was given as one 1-D template
    rates_hz: dict[str, float]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        arrays = self.arrays
        self.lengths = np.repeat([a.shape[1] for a in arrays], [len(a) for a in arrays])
        self.is_complex = any(array.dtype.kind == "c" for array in arrays)
        self._tables: dict[bool, list[_Table]] = {}
        self._groups: dict[tuple[range, bool, bool], tuple[TemplateGroup, ...]] = {}
        self.is_double = any(array.real.dtype == np.float64 for array in arrays)

    def __len__(self) -> int:
        return len(self.lengths)

    def check(self, what: str, refuse_zeros: bool, refuse_constant: bool) -> None:
        """Refuse a template that could give no meaningful score."""
        first = 0
        for array in self.arrays:
            energy = _energies(array)
            # One pass clears nearly all, and only the doubtful rows are read again.
            doubtful = ~np.isfinite(energy) | (energy == 0)
            if refuse_constant:
                doubtful |= array[:, 0] == array[:, -1]
            for index in np.flatnonzero(doubtful):
                row, name = array[index], what.format(first + index)
                if not np.isfinite(row).all():
                    raise InputError(f"{name} holds a NaN or an infinity; replace it with 0")
                if (refuse_zeros and not row.any()) or (refuse_constant and (row == row[0]).all()):
                    raise InputError(f"{name} is flat, so it matches nothing; leave it out")
            first += len(array)

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for array in self.arrays:
            digest.update(f"{array.dtype.str}{array.shape}".encode())
            digest.update(array.data)
        return digest.hexdigest()

    def groups(
        self, numbers: range, same_length: bool, as_blobs: bool
    ) -> tuple[TemplateGroup, ...]:
        """Those templates as a task takes them. They are made once for all inputs."""
        if same_length not in self._tables:
            self._tables[same_length] = list(self._sorted(same_length))
        if (key := (numbers, same_length, as_blobs)) not in self._groups:
            groups = []
            for table in self._tables[same_length]:
                first, stop = table.numbers.searchsorted([numbers.start, numbers.stop])
                most = max(1, _BLOB_BYTES // table.rows[0].nbytes) if as_blobs else len(self)
                for at in range(first, stop, most):
                    rows = table.rows[some := slice(at, min(at + most, stop))]
                    source = Blob.of(rows) if as_blobs else Memory(rows)
                    which = table.numbers[some], table.lengths[some]
                    groups.append(TemplateGroup(source, 0, rows.dtype.str, rows.shape[1], *which))
            self._groups[key] = tuple(groups)
        return self._groups[key]

    def _sorted(self, same_length: bool) -> Iterator[_Table]:
        """Tables of templates that share a blocking, or their very length."""
        alike: dict[object, list[tuple[int, NDArray[Any]]]] = defaultdict(list)
        first = 0
        for array in self.arrays:
            length = array.shape[1]
            alike[length if same_length else Blocking.for_length(length)].append((first, array))
            first += len(array)
        for members in alike.values():
            numbers = np.concatenate([at + np.arange(len(array)) for at, array in members])
            yield _Table(_stacked([array for _, array in members]), numbers, self.lengths[numbers])


def load_bank(templates: Any, option: str, iq: bool = False) -> Bank:
    """From an array, a path, or a list of those. `option` names it in messages."""
    templates = list(templates) if isinstance(templates, Iterator | ValuesView) else templates
    is_list = (
        isinstance(templates, list | tuple) or str(getattr(templates, "dtype", "")) == "object"
    )
    is_list = is_list and not all(isinstance(each, Number | np.bool_) for each in templates)
    arrays: list[NDArray[Any]] = []
    rates_hz: dict[str, float] = {}
    items = [*templates] if is_list else [templates]
    for item in (x for each in items for x in (expand(each) if is_in_set(each) else [each])):
        if isinstance(item, str | os.PathLike) and not holds_numbers(item):
            arrays.append(_read(os.fspath(item), iq, rates_hz))
        else:
            arrays += load_arrays(item)
    if not arrays:
        raise InputError(f"{option} holds no array; give at least one")
    tables = [_table(array, option) for array in arrays]
    return Bank(tables, not is_list and len(arrays) == 1 and arrays[0].ndim == 1, rates_hz)


def _read(path: str, iq: bool, rates_hz: dict[str, float]) -> NDArray[Any]:
    """A recording's samples, which are scaled, as one template."""
    recording = open_recording(path)
    if iq and isinstance(recording, Recording) and recording.layout.channels == 2:
        recording = open_recording(path, iq=True)
    if not isinstance(recording, Recording):
        raise InputError(f"{recording.name} is a stream; save the templates in a file")
    if recording.layout.channels > 1:
        raise InputError(f"{path} has {recording.layout.channels} channels; save one, or pass --iq")
    stored = recording.layout.format
    if iq and not stored.is_complex and hints_in(path).format:
        raise InputError(
            f"with --iq, {path} could hold real values or pairs of I and Q; save real ones with"
            f" numpy.save, or for pairs name it .c{format_name(stored)}"
        )
    _check_length(path, recording.samples)
    if recording.layout.rate_hz:
        rates_hz[path] = recording.layout.rate_hz
    return decode(recording.source.read(0, recording.source.size), recording.layout.format)


def _table(array: NDArray[Any], option: str) -> NDArray[Any]:
    if array.dtype.kind not in "biufc" or array.ndim not in (1, 2):
        raise InputError(
            f"{option} holds {array.dtype} in the shape {array.shape}; give numbers, in 1-D or 2-D"
        )
    if not array.size:
        raise InputError(f"{option} is empty, or one of them is; give each at least one sample")
    _check_length(option, array.shape[-1])
    is_double = np.result_type(array.real.dtype, np.float32).itemsize > 4
    dtype = f"c{16 if is_double else 8}" if array.dtype.kind == "c" else f"f{8 if is_double else 4}"
    return np.ascontiguousarray(array, dtype).reshape(-1, array.shape[-1])


def _check_length(name: str, samples: int) -> None:
    if samples > MAX_TEMPLATE_SAMPLES:
        raise InputError(
            f"{name} is {samples} samples long, over the limit of {MAX_TEMPLATE_SAMPLES};"
            " shorten it, or lower the sample rate"
        )


def _energies(rows: NDArray[Any]) -> NDArray[Any]:
    """With einsum, since vecdot keeps the GIL for a few long rows."""
    shares = np.array_split(rows.view(rows.real.dtype), -(-rows.nbytes // _THREAD_BYTES))
    with ThreadPoolExecutor(usable_cores()) as threads:
        each = map if len(shares) == 1 else threads.map
        return np.concatenate([*each(lambda parts: np.einsum("ij,ij->i", parts, parts), shares)])


def _stacked(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    if len(arrays) == 1:
        return arrays[0]
    shape = sum(map(len, arrays)), max(array.shape[1] for array in arrays)
    rows, first = np.zeros(shape, np.result_type(*{array.dtype for array in arrays})), 0
    for array in arrays:
        rows[first : first + len(array), : array.shape[1]] = array
        first += len(array)
    return rows
