"""An operation on one input, together with its open outputs."""

import contextlib
import time
from collections.abc import Generator
from typing import Generic, TypeVar

from gpugrid.client.operation import Operation
from gpugrid.operations.common.destination import Destination

T = TypeVar("T")


class RecordingRun(Generic[T]):
    """A job that has been checked, and whose outputs are open, before any grid starts."""

    def __init__(self, operation: Operation[T], destination: Destination[T]) -> None:
        self.operation, self.destination = operation, destination

    def write(self, items: Generator[T, None, None]) -> None:
        """Take the operation's items. After a failure, outputs are removed or set aside."""
        summary, destination = self.operation.summary, self.destination
        with contextlib.closing(self), contextlib.closing(items):
            for item in items:
                began = time.perf_counter()
                destination.add(item)
                summary.write_s += time.perf_counter() - began
            destination.commit()
        summary.details.update(destination.details())
        summary.find_pace(destination.reads_file, destination.is_file)

    def close(self) -> None:
        self.destination.close()
