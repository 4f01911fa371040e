"""FILE.py:FUNCTION. It first runs on the worker, so the submitter needs none of its imports."""

import dataclasses
import functools
import importlib
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from gpugrid.client.own_modules import OwnModules, compiled
from gpugrid.errors import InputError, suggestion


@dataclass(frozen=True)
class Script:
    """A function that is named by its file."""

    path: str
    function: str

    @classmethod
    def named(cls, target: str) -> Self:
        path, _, function = target.rpartition(":")
        if not path or not function.isidentifier():
            raise InputError(f"{target!r} names no function; write it like filters.py:smooth")
        try:
            compiled(path)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}; check the path") from None
        except SyntaxError as error:
            line = f", line {error.lineno}" if error.lineno else ""
            raise InputError(f"{path}{line}: {error.msg}; mend it") from None
        except ValueError:
            raise InputError(f"{path} is not Python source; save it as UTF-8 text") from None
        return cls(os.path.abspath(path), function)

    @property
    def _stem(self) -> str:
        return re.split(r"[\\/]", self.path)[-1].removesuffix(".py")

    @property
    def _module(self) -> str:
        """Its own name, unless that would hide a module that everything needs."""
        name = self._stem.replace(".", "_")
        is_taken = name in sys.stdlib_module_names or name in (
            "numpy",
            "cupy",
            "gpugrid",
            "__main__",
        )
        return f"{name}_script" if is_taken else name

    def own_modules(self) -> OwnModules:
        own = OwnModules(os.path.dirname(self.path))
        own.add(self._module, self.path)
        return own

    def load(self) -> Callable[..., Any]:
        names = vars(importlib.import_module(self._module))
        if callable(found := names.get(self.function)):
            return functools.wraps(found)(lambda *args, **shared: _plain(found(*args, **shared)))
        known = [name for name, value in names.items() if callable(value)]
        hint = suggestion(self.function, known) if known else "define it there"
        raise InputError(f"{self._stem}.py has no function {self.function!r}; {hint}")


def _plain(value: Any) -> Any:
    """A result with dicts in place of its records, whose classes the submitter cannot import."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (tuple, list) else value
