"""What an engine's last jobs compiled and uploaded, kept for their next tasks."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from gpugrid.pipeline.engine import Engine

T = TypeVar("T")

_KEPT = 2  # each may hold a large table or window

_lock = threading.Lock()
_recent: weakref.WeakKeyDictionary[Engine, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def kept(engine: Engine, key: Hashable, make: Callable[[], T]) -> T:
    with _lock:
        recent = _recent.setdefault(engine, {})
        value: T = recent.pop(key) if key in recent else make()
        recent[key] = value
        if len(recent) > _KEPT:
            del recent[next(iter(recent))]
        return value
