"""What a user's function reaches, as far as its code tells without being run."""

import dis
import functools
import random
import sys
from enum import Enum
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from gpugrid.client.own_modules import OwnModules, names_in, nested
from gpugrid.operations.map import guests

_SEEDING = {"seed", "manual_seed", "seed_everything", "set_seed", "set_state", "setstate"}
_SETTING = {"chdir", "catch_warnings", "redirect_stdout", "redirect_stderr", "pyplot"}
_FILLING = {"fill", "copyto", "put", "copy_", "fill_", "zero_", "readinto"}
_MOST_VALUES = 1000  # looked at inside containers


class Reach:
    """The user's code that a function refers to, and the values that it does."""

    def __init__(self, function: Any, shared: Any) -> None:
        self.names: set[str] = set()  # that the code uses
        self._codes: list[CodeType] = []
        self._values: dict[int, Any] = {}
        self._own, self._has_objects = OwnModules(), False
        waiting = [shared, function]
        while waiting:
            if id(value := waiting.pop()) not in self._values:
                self._values[id(value)] = value
                waiting += self._referents(value)

    def conflict(self) -> str | None:
        """What the function may do that would disturb a call in another thread."""
        values = self._values.values()
        modules = {each.__name__.split(".")[-1] for each in values if isinstance(each, ModuleType)}
        if self.names & _SEEDING:
            return "seed a global random generator"
        if any(map(is_generator, values)):
            return "draw from one random generator"
        if setting := (self.names | modules) & _SETTING:
            return f"use {min(setting)}"
        steps = {step for code in self._codes for step in _writes(code)}
        if "variable" in steps or ("attribute" in steps and self._has_objects):
            return "set a variable outside itself"
        if ("array" in steps or self.names & _FILLING) and any(map(_is_buffer, values)):
            return "write to an array outside itself"
        return None

    def _referents(self, value: Any) -> list[Any]:
        if isinstance(value, functools.partial):
            return [value.func]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if type(value) in (dict, list, tuple):
            parts = value.values() if type(value) is dict else value
            return list(parts) if len(self._values) + len(parts) < _MOST_VALUES else []
        if isinstance(value, FunctionType) and self._is_users(value):
            return self._used_by(value)
        if isinstance(value, type):
            own_classes = filter(self._is_users, value.__mro__)
            members = [each for kind in own_classes for each in vars(kind).values()]
            return [each.fget if isinstance(each, property) else each for each in members]
        if isinstance(value, SimpleNamespace) or self._is_users(type(value)):
            self._has_objects |= not isinstance(value, Enum)
            return [type(value), *getattr(value, "__dict__", {}).values()]
        return [getattr(value, "__wrapped__", None)] if callable(value) else []

    def _used_by(self, function: FunctionType) -> list[Any]:
        names = names_in(function.__code__)
        self.names |= names
        self._codes.append(function.__code__)
        found = [function.__globals__[name] for name in names & function.__globals__.keys()]
        for cell in function.__closure__ or ():
            found += [cell.cell_contents] if _is_filled(cell) else []
        found += [function.__defaults__, function.__kwdefaults__]
        modules = [each for each in found if isinstance(each, ModuleType)]
        return found + [vars(each)[name] for each in modules for name in names & vars(each).keys()]

    def _is_users(self, value: Any) -> bool:
        module = str(value.__module__)
        return module == "__main__" or module not in sys.modules or self._own.add(module)


def is_generator(value: Any) -> bool:
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return True
    library = str(type(value).__module__).partition(".")[0]
    return library in ("torch", "cupy") and type(value).__name__ in ("Generator", "RandomState")


def _is_buffer(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable
    return isinstance(value, bytearray) or guests.is_tensor(value)


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


@functools.lru_cache(maxsize=1024)
def _writes(code: CodeType) -> frozenset[str]:
    """Which it sets of: a "variable" that outlives the call, any "attribute", any "array"."""
    found = set()
    for each in nested(code):
        for step in dis.get_instructions(each):
            is_outer = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            if is_outer or step.opname == "STORE_GLOBAL":
                found.add("variable")
            elif step.opname == "STORE_ATTR" and not each.co_name.endswith("init__"):
                found.add("attribute")
            elif step.opname in ("STORE_SUBSCR", "STORE_SLICE"):
                found.add("array")
        if any(type(keywords) is tuple and "out" in keywords for keywords in each.co_consts):
            found.add("array")
    return frozenset(found)
