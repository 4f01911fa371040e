"""Pickles a user's code so that a machine without their files can load it."""

import contextlib
import functools
import io
import marshal
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any

import cloudpickle

_CACHED = type(functools.cache(int))
_registering = threading.RLock()


class Pickler:
    """Pickles installed packages by name, and the user's own modules by value."""

    def __init__(self) -> None:
        self._own: list[Any] | None = None

    def dumps(self, value: Any) -> bytes:
        if self._own is None:
            self._own = _own_modules()
        try:
            with _by_value(self._own):
                return _dumps(value)
        except Exception:  # the worker may have those modules after all
            return _dumps(value)


def _dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5).dump(value)
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:  # cloudpickle would drop its file name, which a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        if kind is _CACHED and _travels_by_value(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind.__name__ in ("ElementwiseKernel", "ReductionKernel") and _is_cupys(kind):
            # Once it has been called, its caches hold compiled code, which does not pickle.
            make, arguments, state = value.__reduce__()
            options = getattr(value, "kwargs", None)
            fresh: Iterator[Any] = (
                {} if isinstance(x, dict) and x is not options else x for x in state
            )
            return make, arguments, tuple(fresh)
        return super().reducer_override(value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _is_cupys(kind: type) -> bool:
    return kind.__module__.startswith("cupy.")


def _travels_by_value(module: str) -> bool:
    top = module.partition(".")[0]
    return top == "__main__" or top in cloudpickle.list_registry_pickle_by_value()


@contextlib.contextmanager
def _by_value(modules: list[Any]) -> Iterator[None]:
    with _registering, contextlib.ExitStack() as stack:
        before = cloudpickle.list_registry_pickle_by_value()
        for module in modules:
            if module.__name__ not in before and module.__name__ in sys.modules:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _own_modules() -> list[Any]:
    found = {}
    for name, module in sys.modules.copy().items():
        if "." in name or name in ("gpugrid", "__main__") or name in sys.stdlib_module_names:
            continue
        names = getattr(module, "__dict__", {})
        place = names.get("__file__") or next(iter(names.get("__path__") or ()), None)
        if isinstance(place, str) and names.get("__name__") == name and _is_own(place):
            found[name] = module
    return list(found.values())


@functools.cache
def _is_own(path: str) -> bool:
    folders = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    parts = path.split(os.sep)
    if {"site-packages", "dist-packages"} & set(parts) or path.startswith(folders):
        return False
    # As `pip install --target` leaves them.
    package = os.path.dirname(path) if parts[-1] == "__init__.py" else path
    return not _holds_installs(os.path.dirname(package))


@functools.cache
def _holds_installs(folder: str) -> bool:
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(folder))
    except OSError:
        return True
