"""A connection to a grid, whether embedded or on other machines."""

import asyncio
import logging
import os
import time
import warnings
from collections import deque
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from distributed import Client
from distributed.versions import VersionMismatchWarning

from gpugrid import config, connect
from gpugrid.config import Settings
from gpugrid.errors import InputError, JobError
from gpugrid.protocol.messages import KEY, PROTOCOL, Backend
from gpugrid.runtime.context import Context, Outcome

T = TypeVar("T")

log = logging.getLogger("gpugrid.client")

LOCAL = "local"  # the address of the embedded grid, for when another is configured
RECONNECT_S = 30.0
_STARTING_S = 2.0  # a script may have started the scheduler on the line before
BACKENDS: dict[str, Backend] = {"gpu": "cuda", "cpu": "cpu"}

# Starts a task on the embedded grid's worker, given a test for whether it is cancelled.
Shortcut = Callable[[Callable[[Context], Any], Callable[[], bool]], Future[Outcome]]


@dataclass
class Session:
    client: Client
    close: Callable[[], None]
    in_process: bool = False  # its worker can use the caller's memory
    backend: Backend | None = None  # of the embedded grid, which no other worker will join
    said: set[str] = field(default_factory=set)  # warnings that one job has given for all
    successor: "Session | None" = None  # for new jobs, once the worker has left this process
    shortcut: Shortcut | None = None
    placed: set[Hashable] = field(default_factory=set)  # needs that a worker has been found for

    def spawn(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Run `work` on the Dask client's event loop."""
        loop: Any = self.client.loop
        return asyncio.run_coroutine_threadsafe(work, loop.asyncio_loop)

    async def ask(self, op: str, **args: object) -> Any:
        """The answer of one of the plugin's handlers; None from a scheduler without it."""
        async with asyncio.timeout(5):
            return await getattr(self.client.scheduler, op)(**args)


def streamline(stream: Any) -> None:
    """Dask holds each message for up to 10 ms, and keeps the last thousand with their data."""
    stream.interval = 0
    stream.recent_message_log = deque(maxlen=0)


def _is_news(record: logging.LogRecord) -> bool:
    """Dask warns when a result went with its worker. Our jobs count that as a retry."""
    return not (str(record.msg).startswith("Couldn't gather") and f"{KEY}-" in str(record.args))


def open_session(target: str | Client | None, settings: Settings, isolate: bool = False) -> Session:
    """With `isolate`, an embedded grid runs its tasks in a child process."""
    logging.getLogger("distributed.client").addFilter(_is_news)
    if isinstance(target, Client):
        if target.asynchronous:
            raise InputError("Grid needs a blocking Dask client; leave out asynchronous=True")
        return Session(target, close=lambda: None)
    if target is None or target == LOCAL:
        from gpugrid.client.executors.embedded import start_embedded

        return start_embedded(settings, isolate)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", VersionMismatchWarning)  # each job says what matters
        client = _connect(target, settings, timeout=RECONNECT_S, set_as_default=False)
    return Session(client, close=lambda: client.close(timeout=3))


def dask_client(
    scheduler: str | None = None,
    *,
    config_file: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Client:
    """A plain Dask client of `scheduler` or the configured grid, with your certificate.

    `options` go to `distributed.Client`.
    """
    settings = config.load(Path(config_file) if config_file else None, scheduler=scheduler)
    if settings.scheduler is None or settings.scheduler == LOCAL:
        raise InputError("no scheduler is set; pass its address, or run `gpugrid join`")
    return _connect(settings.scheduler, settings, **options)


def _reach(address: str, settings: Settings) -> None:
    """Fails fast, and with the cause, where Dask would only time out."""
    deadline = time.monotonic() + _STARTING_S
    while True:
        try:
            connect.call(address, "gpugrid_hello", settings, timeout_s=4, protocol=PROTOCOL)
            return
        except JobError as error:
            is_refused = isinstance(error.__context__, ConnectionRefusedError)
            if not is_refused or time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def _connect(target: str, settings: Settings, **options: Any) -> Client:
    address = str(connect.parse_address(target))
    _reach(address, settings)
    try:
        return Client(address, security=connect.security_for(address, settings), **options)
    except (ImportError, OSError) as error:  # the first is how Dask passes on a refusal
        raise JobError(str(error)) from None
