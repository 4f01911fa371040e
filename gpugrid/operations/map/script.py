"""A function that travels as the source of its file, and so is first run on the worker."""

import builtins
import linecache
import os
import sys
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from gpugrid.errors import InputError, suggestion


@dataclass(frozen=True)
class Script:
    """A function, named by its module, with the source that it needs."""

    module: str
    function: str
    sources: dict[str, tuple[str, str]]  # its module and the neighbours it imports: path, text

    @property
    def folder(self) -> str:
        return os.path.dirname(self.sources[self.module][0])

    def load(self) -> Callable[..., Any]:
        """Its modules are its own: no other job sees them, whatever their names."""
        modules: dict[str, ModuleType] = {}
        importing = threading.RLock()

        def private(name: str) -> ModuleType:
            with importing:
                if name not in modules:
                    module = modules[name] = ModuleType(f"{name}_{uuid.uuid4().hex[:8]}")
                    _run(module, *self.sources[name], {**vars(builtins), "__import__": import_})
                return modules[name]

        def import_(name: str, *args: Any, **options: Any) -> ModuleType:
            is_neighbour = name in self.sources and name != self.module
            return private(name) if is_neighbour else __import__(name, *args, **options)

        names = vars(private(self.module))
        if callable(found := names.get(self.function)):
            function: Callable[..., Any] = found
            return function
        known = [name for name, value in names.items() if callable(value)]
        hint = suggestion(self.function, known) if known else "define it there"
        raise InputError(f"{self.module}.py has no function {self.function!r}; {hint}")


def _run(module: ModuleType, path: str, text: str, own_builtins: dict[str, Any]) -> None:
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path  # for tracebacks
    vars(module).update(__file__=path, __builtins__=own_builtins)
    sys.modules[module.__name__] = module  # dataclasses look there
    try:
        exec(compile(text, path, "exec"), vars(module))
    finally:
        del sys.modules[module.__name__]
