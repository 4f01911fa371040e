"""Lets Dask's `get_worker()` answer in a function that runs outside Dask's worker."""

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace

from gpugrid.runtime.context import Context


@contextlib.contextmanager
def standing_in_for_worker(context: Context) -> Iterator[None]:
    from distributed.worker import _worker_cvar  # late: few functions need Dask

    token = _worker_cvar.set(_stand_in(context.worker, context.address))  # type: ignore[arg-type]
    try:
        yield
    finally:
        _worker_cvar.reset(token)


@functools.cache  # a function may keep things on it
def _stand_in(name: str, address: str) -> SimpleNamespace:
    return SimpleNamespace(name=name, address=address)
