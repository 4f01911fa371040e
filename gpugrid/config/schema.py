"""How a dataclass describes a table of settings."""

from collections.abc import Callable
from dataclasses import field
from pathlib import Path
from typing import Any, TypeVar

from gpugrid.errors import InputError, suggestion

T = TypeVar("T")


def setting(default: T, parse: Callable[[Any], T]) -> T:
    """A field read by `parse`, which gets a TOML value or the text of a variable or flag."""
    return field(default=default, metadata={"parse": parse})


def text(value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{value!r} is not text; put it in quotes")
    if not value.strip():
        raise InputError("it is empty; give a value, or leave it out")
    return value


def path(value: object) -> Path:
    return (value if isinstance(value, Path) else Path(text(value))).expanduser()


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = text(value).strip().lower()
        if word not in choices:
            raise InputError(f"{value!r} is not known; {suggestion(word, choices)}")
        return word

    return parse


def yes_or_no(value: object) -> bool:
    return one_of("true", "false", "yes", "no", "1", "0")(str(value)) in ("true", "yes", "1")
