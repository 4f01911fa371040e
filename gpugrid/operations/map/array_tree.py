"""An input or a result, taken apart into its arrays and the rest."""

import copy
import dataclasses
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

DEVICE_TYPES = "?bhilqBHILQefdFD"  # what CuPy holds; arrays of other types are plain values
SCALARS = (int, float, complex, str, bytes, type(None), np.number, np.bool_)


class Slot(int):
    """The place of the array of this number."""


class Pickled(NamedTuple):
    """A value pickled apart from its task, so that failing to load it fails only this value."""

    data: bytes


class ArrayTree(NamedTuple):
    """A value whose arrays have been taken out, so that the pipeline can move them."""

    frame: Any  # the value with a Slot for each array; perhaps Pickled
    arrays: list[Any]

    @property
    def nbytes(self) -> int:
        rest = len(self.frame.data) if isinstance(self.frame, Pickled) else 0
        return rest + sum(array.nbytes for array in self.arrays)

    def pickled_with(self, dumps: Callable[[Any], bytes]) -> "ArrayTree":
        if type(self.frame) in (Slot, Pickled, *SCALARS):
            return self
        return ArrayTree(Pickled(dumps(self.frame)), self.arrays)


def unpickled(value: Any) -> Any:
    return pickle.loads(value.data) if isinstance(value, Pickled) else value


def take_apart(value: Any, convert: Callable[[Any], tuple[bool, Any]]) -> ArrayTree:
    """`convert` says whether an innermost value is an array, and gives what to keep of it."""
    arrays = []

    def take(leaf: Any) -> Any:
        is_array, kept = convert(leaf)
        if not is_array:
            return kept
        arrays.append(kept)
        return Slot(len(arrays) - 1)

    return ArrayTree(rebuild(value, take), arrays)


def put_together(frame: Any, arrays: list[Any]) -> Any:
    return rebuild(unpickled(frame), lambda leaf: arrays[leaf] if type(leaf) is Slot else leaf)


def rebuild(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples, lists, dicts and dataclasses, with each innermost value changed."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([rebuild(part, change) for part in value])
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make([rebuild(part, change) for part in value])
    if isinstance(value, dict):
        value = copy.copy(value)
        for key, part in value.items():
            value[key] = rebuild(part, change)
        return value
    if hasattr(kind, "__dataclass_fields__"):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(value, field.name, rebuild(getattr(value, field.name), change))
        return value
    return change(value)
