"""What a task is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gpugrid.pipeline.engine import Engine
from gpugrid.pipeline.lane import Lane
from gpugrid.protocol.messages import Backend

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Context:
    """The one argument of every task."""

    engine: Engine
    cancelled: Callable[[], bool] = bool  # true once no one wants the result
    _spans: list[tuple[float, float, float]] = field(default_factory=list)

    def run(
        self,
        step: Callable[[Lane, T], R],
        items: Sequence[T],
        *,
        item_bytes: int = 0,
    ) -> list[R]:
        """Engine.run, which also stops when cancelled and notes where the time went."""

        def timed(lane: Lane, item: T) -> R:
            start, read_s, write_s = lane.clock_s(), lane.read_s, lane.write_s
            result = step(lane, item)
            total_s = lane.clock_s() - start
            self._spans.append((total_s, lane.read_s - read_s, lane.write_s - write_s))
            return result

        return self.engine.run(timed, items, item_bytes=item_bytes, cancelled=self.cancelled)

    def shares(self) -> tuple[float, float]:
        """The parts of the lanes' time that went to reading the source and to writing the sink."""
        total_s, read_s, write_s = map(sum, zip((1e-9, 0.0, 0.0), *self._spans, strict=True))
        return read_s / total_s, write_s / total_s


@dataclass(frozen=True)
class Outcome:
    value: Any
    # Our own errors travel as values, so that they do not fill the lender's log.
    error: Exception | None
    worker: str
    backend: Backend
    seconds: float
    read_share: float
    write_share: float
