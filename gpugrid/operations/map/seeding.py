"""Tells whether a function may seed a global generator, which threads cannot share."""

import functools
import sys
from types import FunctionType, ModuleType
from typing import Any

from gpugrid.client.own_modules import OwnModules, names_in

_SEEDING = {"seed", "manual_seed", "seed_everything", "set_seed", "set_state", "setstate"}


def may_seed(function: Any) -> bool:
    """Whether it, or the user's code that it refers to, names one of the calls that seed."""
    own, waiting, seen = OwnModules(), [function], set[int]()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, functools.partial):
            waiting.append(value.func)
        elif isinstance(value, FunctionType) and _is_users(value, own):
            names = names_in(value.__code__)
            if names & _SEEDING:
                return True
            found = [value.__globals__[name] for name in names & value.__globals__.keys()]
            for cell in value.__closure__ or ():
                found += [cell.cell_contents] if cell != type(cell)() else []
            modules = [each for each in found if isinstance(each, ModuleType)]
            waiting += found + [vars(m)[name] for m in modules for name in names & vars(m).keys()]
        elif callable(value):
            kind = value if isinstance(value, type) else type(getattr(value, "__self__", value))
            waiting += vars(kind).values() if _is_users(kind, own) else ()
            waiting.append(getattr(value, "__wrapped__", None))
    return False


def _is_users(value: Any, own: OwnModules) -> bool:
    module = str(value.__module__)
    return module == "__main__" or module not in sys.modules or own.add(module)
