"""What a task is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpugrid.messages import Backend
from gpugrid.pipeline.engine import Engine


@dataclass(frozen=True)
class Context:
    """The one argument of every task."""

    engine: Engine
    cancelled: Callable[[], bool] = bool  # true once no one wants the result


@dataclass(frozen=True)
class Outcome:
    value: Any
    worker: str
    backend: Backend
    seconds: float
    not_visible: bool = False  # the task names a file that this worker cannot see
