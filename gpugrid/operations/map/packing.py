"""Turns a caller's function and inputs into what a task carries."""

import contextlib
import copy
import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.buffers import Memory
from gpugrid.data.files import FileSource, NotVisible
from gpugrid.errors import InputError
from gpugrid.operations.map.array_tree import DEVICE_TYPES, SCALARS, ArrayTree, Pickled, take_apart
from gpugrid.operations.map.failure import CallFailure
from gpugrid.operations.map.pickling import Pickler
from gpugrid.operations.map.planning import Hint
from gpugrid.operations.map.program import Program
from gpugrid.operations.map.script import Script
from gpugrid.operations.map.task import Input
from gpugrid.pipeline.copies import Stored
from gpugrid.readers import npy
from gpugrid.readers.streams import SourceCursor

_NOTHING = ArrayTree(None, [])


class NpyPath(str):
    """A .npy file, whatever its name."""


@dataclass(slots=True)
class Item:
    """An input, from when it is read until its result is known."""

    index: int
    tree: ArrayTree = _NOTHING
    hint: Hint | None = None
    likeness: int = 0  # equal for inputs of the same shapes and parameters
    size: int = 0
    file_bytes: int = 0  # the part of `size` that a worker may read for itself
    files: tuple[str, ...] = ()
    failure: CallFailure | None = None  # if it cannot be sent
    is_suspect: bool = False  # it was in a batch that crashed its worker
    too_small: tuple[int, CallFailure] | None = None  # the VRAM that it has run out of, and how

    @property
    def goes_alone(self) -> bool:
        return self.is_suspect or self.too_small is not None


def pack(index: int, value: Any, hints: Callable[[Any], Any] | None, copies: bool) -> Item:
    """With `copies`, the item does not change when the caller refills its arrays."""
    item, scalars = Item(index), []

    def convert(leaf: Any) -> tuple[bool, Any]:
        if _is_npy_path(leaf):
            item.files += (str(leaf),)
            if isinstance(leaf := _open_npy(leaf), Stored):
                item.file_bytes += leaf.nbytes
                return True, leaf
        elif isinstance(leaf, SCALARS):
            scalars.append(leaf)
            return False, leaf
        return _convert(leaf, copies)

    try:
        item.tree = take_apart(value, convert)
        item.size = item.tree.nbytes
        item.likeness = hash((*scalars, *((x.shape, x.dtype) for x in item.tree.arrays)))
        item.hint = _hint(hints(value)) if hints else None
    except Exception as error:
        item.failure = CallFailure.of(error)
    return item


def to_input(item: Item, by_value: bool, pickler: Pickler | None) -> Input:
    """`pickler` is for an input that leaves this process."""
    tree = item.tree
    if by_value and item.file_bytes:
        tree = ArrayTree(tree.frame, [_read(array) for array in tree.arrays])
    try:
        tree = tree.pickled_with(pickler.dumps) if pickler else tree
    except Exception as error:
        raise InputError(f"it cannot be sent ({error}); give arrays and plain values") from None
    return Input(item.index, tree, item.likeness, item.hint)


def make_program(function: Callable[..., Any] | Script, shared: Mapping[str, Any]) -> Program:
    before: tuple[Any, ...] = ()
    if isinstance(function, functools.partial):
        before, shared = function.args, {**function.keywords, **shared}
        function = function.func
    if not isinstance(function, Script):
        if not callable(function):
            raise InputError(f"a {type(function).__name__} is not a function; pass one first")
        _check_keywords(function, before, shared)

    def convert(leaf: Any) -> tuple[bool, Any]:
        if _is_npy_path(leaf) and isinstance(leaf := _open_npy(leaf), Stored):
            return True, _read(leaf)
        return _convert(leaf, copies=False)

    return Program(function, take_apart((before, dict(shared)), convert))


def pickled_program(program: Program, pickler: Pickler) -> Program:
    function = program.function
    try:
        function = function if isinstance(function, Script) else Pickled(pickler.dumps(function))
        return Program(function, program.shared.pickled_with(pickler.dumps))
    except Exception as error:
        raise InputError(
            f"the function, or something that it refers to, cannot be sent ({error});"
            " make that inside the function"
        ) from None


def check_npy(path: str, tolerant: bool) -> int:
    """The bytes of its array. A bad file is refused now, unless it is to fail in its turn."""
    try:
        return _open_header(path)[1].size
    except InputError:
        if tolerant:
            return 0
        raise


def _open_header(path: str | os.PathLike[str]) -> tuple[FileSource, npy.NpyHeader]:
    file = FileSource(path)
    try:
        if not npy.is_npy(cursor := SourceCursor(file)):
            raise InputError("it is not a .npy file; write it with numpy.save")
        header = npy.read_header(cursor)
        npy.elements(header, file)  # refuses a truncated file
    except InputError as error:
        raise InputError(f"{file.name}: {error}") from None
    return file, header


def _open_npy(path: str | os.PathLike[str]) -> Stored | NDArray[Any]:
    """Where the file's elements lie; or, if a GPU cannot take them as they are, the array."""
    file, header = _open_header(path)
    if header.dtype.isnative and header.dtype.char in DEVICE_TYPES and not header.column_major:
        closed = copy.copy(file)  # thousands may be waiting
        return Stored(closed, header.start, header.shape, header.dtype, header.size)
    data = file.read(header.start, header.size)
    return np.ndarray(header.shape, header.dtype, data, order="F" if header.column_major else "C")


def _is_npy_path(value: Any) -> bool:
    if type(value) is NpyPath:
        return True
    return isinstance(value, str | os.PathLike) and str(value)[-4:].lower() == ".npy"


def _convert(value: Any, copies: bool) -> tuple[bool, Any]:
    if type(value) not in (np.ndarray, np.memmap):
        if not (hasattr(value, "__cuda_array_interface__") and hasattr(value, "get")):
            return False, value
        value, copies = value.get(), False
    if value.dtype.char not in DEVICE_TYPES:
        return False, np.array(value)
    copies = copies and getattr(value, "mode", None) != "r"  # a file mapped for reading stays put
    array = np.array(value, value.dtype.newbyteorder("="), order="C", copy=copies or None)
    return True, Stored.of(array)


def _read(array: Stored) -> Stored:
    if not isinstance(array.source, FileSource):
        return array
    try:
        (file := copy.copy(array.source)).attach()
    except NotVisible:
        raise InputError(f"{file.name} changed during the job; run again") from None
    return array._replace(source=Memory(file.read(array.start, array.nbytes)), start=0)


def _hint(given: Any) -> Hint:
    with contextlib.suppress(TypeError, ValueError):
        parts = [float(part) for part in (given if isinstance(given, tuple | list) else [given])]
        if all(0 <= part < math.inf for part in parts):
            return Hint(*parts)
    raise InputError(f"its hint is {given!r}; return seconds, or seconds and the result's bytes")


def _check_keywords(function: Any, before: tuple[Any, ...], shared: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind_partial(*before, **shared)
    except ValueError:  # it has no signature
        pass
    except TypeError as error:
        if not isinstance(function, np.ufunc):
            raise InputError(
                f"the function cannot be given the shared arguments ({error}); check their names"
            ) from None
