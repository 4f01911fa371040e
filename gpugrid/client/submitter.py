"""What `Grid` and the `submit` commands have in common: an open executor, and a way to run jobs."""

import contextlib
import weakref
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Self

from gpugrid.client.executors import open_executor
from gpugrid.client.executors.base import Placement
from gpugrid.client.job import JobRunner
from gpugrid.client.operation import Operation, T
from gpugrid.client.summary import Summary
from gpugrid.config import Settings
from gpugrid.errors import InputError

if TYPE_CHECKING:
    from distributed import Client


class Submitter:
    """A connection to a grid. Each operation adds its methods to `Grid` in a subclass of this."""

    def __init__(self, settings: Settings, isolate: bool, client: "Client | None" = None) -> None:
        self._settings, self._client = settings, client
        self._placement = Placement.of(settings)
        self._executor = open_executor(settings, isolate, client)
        self._close = weakref.finalize(self, self._executor.close)
        self._summary: Summary | None = None

    @property
    def summary(self) -> dict[str, Any]:
        """What the latest job did, as ``submit --json`` prints it."""
        return self._summary.as_dict() if self._summary else {}

    def _run(
        self, operation: Operation[T], on_progress: Callable[[], object] = bool
    ) -> Generator[T, None, None]:
        """The operation's items. They keep the grid open for a caller who holds only them."""
        self._check_open()
        self._summary = operation.summary
        runner = JobRunner(operation, self._executor, self._placement, on_progress)
        with contextlib.closing(runner.run()) as items:
            for item in items:
                yield item
                self._check_open()

    def _check_open(self) -> None:
        if not self._close.alive:
            raise InputError("this Grid is closed; use it inside its `with` block")

    def close(self) -> None:
        """Stop the embedded grid, or disconnect. A Dask client that was passed in stays open."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
