"""What a caller can say about a map."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, TypedDict

from gpugrid.errors import InputError, suggestion
from gpugrid.options import Option


class MapOptions(TypedDict, total=False):
    """The options that the command and the method share."""

    order: Annotated[
        str,
        Option(
            "Of the calls: auto (default), organ-pipe, ascending, descending or given.",
            "ORDER",
            "auto",
        ),
    ]
    trace: Annotated[
        str | os.PathLike[str] | None, Option("Write a timeline for Perfetto.", "OUT.json")
    ]


@dataclass(frozen=True)
class MapPlan:
    """A map as plain data, apart from its function and inputs."""

    order: str
    errors: str
    is_ordered: bool = True

    def __post_init__(self) -> None:
        from gpugrid.pipeline.ordering import ORDERS  # late: --help loads no NumPy

        for name, choices in ("order", ORDERS), ("errors", ("raise", "return")):
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} cannot be {value!r}; {suggestion(str(value), choices)}")


def check_arguments(inputs: object, shared: object, hints: object) -> None:
    if not isinstance(shared, Mapping) or not all(type(name) is str for name in shared):
        raise InputError("shared is not a dict of keyword arguments; write it like {'w': w}")
    if not (hints is None or callable(hints)):
        raise InputError("hints is not a function; give one from an input to its seconds")
    is_iterable = hasattr(inputs, "__iter__") or hasattr(inputs, "__getitem__")
    is_one = isinstance(inputs, str | bytes | os.PathLike | Mapping)
    if is_one or not is_iterable or getattr(inputs, "ndim", 1) == 0:
        raise InputError(f"inputs is one {type(inputs).__name__}; give a list or an iterator")
