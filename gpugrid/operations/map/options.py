"""What a caller can say about a map."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpugrid.errors import InputError, suggestion
from gpugrid.pipeline.ordering import ORDERS

_ERRORS = ("raise", "return")


@dataclass(frozen=True)
class MapOptions:
    shared: Mapping[str, Any] = field(default_factory=dict)
    order: str = "auto"
    hints: Callable[[Any], Any] | None = None
    errors: str = "raise"

    def __post_init__(self) -> None:
        for name, value, choices in ("order", self.order, ORDERS), ("errors", self.errors, _ERRORS):
            if value not in choices:
                raise InputError(f"{name} cannot be {value!r}; {suggestion(str(value), choices)}")
        if not isinstance(self.shared, Mapping) or not all(type(x) is str for x in self.shared):
            raise InputError("shared is not a dict of keyword arguments; write it like {'w': w}")
        if not (self.hints is None or callable(self.hints)):
            raise InputError("hints is not a function; give one from an input to its seconds")


def check_inputs(inputs: object) -> None:
    is_iterable = hasattr(inputs, "__iter__") or hasattr(inputs, "__getitem__")
    is_one = isinstance(inputs, str | bytes | os.PathLike | Mapping)
    if is_one or not is_iterable or getattr(inputs, "ndim", 1) == 0:
        raise InputError(f"inputs is one {type(inputs).__name__}; give a list or an iterator")
