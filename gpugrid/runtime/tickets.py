"""Lets a submitter's process have several messages on their way home, over its one socket.

The process posts each to its parent, gets a ticket at once, and later collects the reply.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

from gpugrid.data import records
from gpugrid.data.frames import Frames
from gpugrid.data.transfer.client import STREAMS
from gpugrid.errors import GridError, JobError

_MOST_POSTED = 4 * STREAMS  # for a save and a result at once


def send_each(ask: Callable[..., Any], messages: Iterable[Any]) -> Generator[Any, None, None]:
    """In the process: `Context.send_each`."""
    tickets: deque[int] = deque()
    try:
        for message in messages:
            tickets.append(ask("post", frames=records.dumps(message)))
            if len(tickets) > STREAMS:
                yield ask("collect", tickets.popleft())
        while tickets:
            yield ask("collect", tickets.popleft())
    finally:
        for ticket in tickets:
            with contextlib.suppress(GridError, CancelledError):
                ask("collect", ticket)


class Posted:
    """In the parent: one task's messages that are on their way, by ticket."""

    def __init__(self) -> None:
        self._replies: dict[int, Future[Frames]] = {}
        self._tickets = itertools.count()
        self._threads: ThreadPoolExecutor | None = None

    def add(self, send: Callable[[Frames], Frames], message: Frames) -> int:
        if len(self._replies) >= _MOST_POSTED:
            raise JobError("too many messages are on their way")
        self._threads = self._threads or ThreadPoolExecutor(STREAMS, "gpugrid-pieces")
        self._replies[ticket := next(self._tickets)] = self._threads.submit(send, message)
        return ticket

    def collect(self, ticket: int) -> Frames:
        if not (reply := self._replies.pop(ticket, None)):
            raise JobError("no such message is on its way")
        return reply.result()

    def clear(self) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
        self._replies, self._threads = {}, None
