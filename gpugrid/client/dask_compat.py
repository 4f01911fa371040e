"""All that the submitter's side does to Dask's client beyond its public interface."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import dask
from distributed import Client

from gpugrid.connect import Connection
from gpugrid.protocol.messages import KEY
from gpugrid.units import MIB

T = TypeVar("T")


def spawn(client: Client, work: Coroutine[Any, Any, T]) -> Future[T]:
    """Run `work` on the client's event loop."""
    loop: Any = client.loop
    return asyncio.run_coroutine_threadsafe(work, loop.asyncio_loop)


async def ask(client: Client, op: str, **args: object) -> Any:
    """The answer of one of the plugin's handlers; None from a scheduler without it."""
    async with asyncio.timeout(5):
        return await getattr(_scheduler_of(client), op)(**args)


def connection_like(client: Client) -> Connection:
    """To the same scheduler, with the same certificate."""
    return Connection(_scheduler_of(client).address, client.connection_args.get("ssl_context"))


def _scheduler_of(client: Client) -> Any:
    if (scheduler := client.scheduler) is None:  # it is between two connections
        raise ConnectionError
    return scheduler


async def until_ended(future: Any) -> None:
    """Until a Dask future has finished, failed or been cancelled. It gathers nothing."""
    await future._state.wait()


def send_at_once(client: Client) -> None:
    """Dask holds each message for up to 10 ms, and keeps the last thousand with their data."""
    stream: Any = client.scheduler_comm
    stream.interval, stream.recent_message_log = 0, deque(maxlen=0)


def allowing_large_graphs(size_bytes: int) -> contextlib.AbstractContextManager[Any]:
    """Data rides in the task on purpose: unlike scattered data, it outlives any worker."""
    if size_bytes < 8 * MIB:
        return contextlib.nullcontext()
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"})


def _is_news(record: logging.LogRecord) -> bool:
    """Dask warns when a result went with its worker. Our jobs count that as a retry."""
    return not (str(record.msg).startswith("Couldn't gather") and f"{KEY}-" in str(record.args))


logging.getLogger("distributed.client").addFilter(_is_news)
