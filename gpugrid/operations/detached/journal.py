"""What a detached command learnt by opening its inputs, for when it runs again at the fetch."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

if TYPE_CHECKING:
    from collections.abc import Generator

    from gpugrid.client.operation import Operation

P = ParamSpec("P")
T = TypeVar("T")


class Journal(Protocol):
    """Stands between a command and its inputs, while it is detached or fetched."""

    def open(self, opener: Callable[[], T]) -> T:
        """What `opener` gives, or once gave."""

    def run(self, operation: "Operation[T]") -> "Generator[T, None, None]":
        """In place of running the operation on a grid."""


active_journal: ContextVar[Journal | None] = ContextVar("active_journal", default=None)


def remembered(opener: Callable[P, T]) -> Callable[P, T]:
    """Mark a function that reads a command's inputs. Its result must be picklable.

    At a fetch it is not called, but gives what it gave at the submit. A `Source` in the result
    then reads from the head.
    """

    @functools.wraps(opener)
    def call(*args: Any, **keywords: Any) -> T:
        journal, token = active_journal.get(), active_journal.set(None)  # it may call others
        try:
            bound = functools.partial(opener, *args, **keywords)
            return journal.open(bound) if journal else bound()
        finally:
            active_journal.reset(token)

    return call
