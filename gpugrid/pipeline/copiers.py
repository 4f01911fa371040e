"""Threads that move a large array between the device and ordinary memory or a file.

The CPU must copy each byte through pinned memory, which takes many cores to keep up with the
link. After such a copy a core's caches are cold, and the few lines of Python between two copies
hold the GIL for 200 µs. That caps all threads together at about half of the link. So their
loop is in C, compiled at first use. Without a compiler, each lane makes its own copies.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from ctypes import c_double, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from gpugrid.data.buffers import Bytes, Region, address
from gpugrid.pipeline.device import Device, Stream
from gpugrid.units import KIB, MIB

MAX_COPIERS = 14  # more than the link needs, and on 16 cores it leaves two for Python
# At 1 MiB the link idles between copies. At 4 MiB they leave the cache, and are a quarter slower.
BUFFER_BYTES = 2 * MIB
_LEAST_PIECE_BYTES = 512 * KIB
_UP, _DOWN = 0, 1
_SOURCE = Path(__file__).with_suffix(".c")


class Spent(NamedTuple):
    """Seconds, summed over the copiers."""

    host_s: float
    link_s: float


class _Transfer(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("device", "host")),
        *((name, c_int64) for name in ("fd", "offset", "size", "piece_size", "direction")),
        *((name, c_int64) for name in ("taken", "ended", "failed")),
        *((name, c_double) for name in ("host_s", "link_s")),
        *((name, c_void_p) for name in ("next", "done")),
    )


@functools.cache
def compiled() -> ctypes.CDLL | None:
    """None where there is no working C compiler."""
    try:
        with tempfile.TemporaryDirectory(prefix="gpugrid-") as folder:
            built = Path(folder, "copiers.so")
            command = ["cc", "-O1", "-shared", "-fPIC", "-pthread", "-o", str(built), str(_SOURCE)]
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
            # Loaded from memory, since temporary folders are often mounted noexec.
            os.write(fd := os.memfd_create("gpugrid-copiers"), built.read_bytes())
        library = ctypes.CDLL(f"/proc/self/fd/{fd}")
    except (OSError, subprocess.CalledProcessError):
        return None
    library.pool_new.argtypes, library.pool_new.restype = [c_void_p] * 3, c_void_p
    library.pool_serve.argtypes = [c_void_p, c_int, c_void_p, c_void_p, c_void_p]
    library.pool_run.argtypes = [c_void_p, ctypes.POINTER(_Transfer)]
    library.pool_close.argtypes = library.pool_free.argtypes = [c_void_p]
    return library


class Copiers:
    """Both copies return None if they were not made, or failed: the lane then tries by itself."""

    def __init__(self, device: Device, threads: int) -> None:
        self._device, self._count = device, min(threads, MAX_COPIERS)
        self.may_help = not device.is_host and shutil.which("cc") is not None
        self._lock = threading.Lock()
        self._pool: int | None = None
        self._threads: list[threading.Thread] = []

    def upload(self, target: Any, source: Bytes | Region) -> Spent | None:
        if isinstance(source, Region):
            return self._run(target, _Transfer(fd=source.fd, offset=source.offset, direction=_UP))
        return self._run(target, _Transfer(host=address(source), direction=_UP))

    def download(self, host: Bytes, array: Any) -> Spent | None:
        return self._run(array, _Transfer(host=address(host), direction=_DOWN))

    def close(self) -> None:
        if self._pool and (library := compiled()):
            library.pool_close(self._pool)
            for thread in self._threads:
                thread.join()
            library.pool_free(self._pool)
        self._pool, self.may_help = None, False

    def _run(self, array: Any, transfer: _Transfer) -> Spent | None:
        if not (library := self._started()):
            return None
        transfer.device, transfer.size = self._device.address(array), array.size
        pieces = -(-array.size // (self._count * _LEAST_PIECE_BYTES))
        transfer.piece_size = min(pieces * _LEAST_PIECE_BYTES, BUFFER_BYTES)
        library.pool_run(self._pool, transfer)
        return None if transfer.failed else Spent(transfer.host_s, transfer.link_s)

    def _started(self) -> ctypes.CDLL | None:
        with self._lock:
            if not (library := compiled() if self.may_help else None):
                self.may_help = False
            elif not self._pool:
                self._start(library)
            return library

    def _start(self, library: ctypes.CDLL) -> None:
        buffers = self._device.pinned(self._count * 2 * BUFFER_BYTES).reshape(self._count, 2, -1)
        streams = [self._device.stream() for _ in buffers]
        if not (pool := library.pool_new(*self._device.copy_calls())):
            raise MemoryError
        for index, (stream, pair) in enumerate(zip(streams, buffers, strict=True)):
            # Half of them prefer each direction, so that the link is used both ways at once.
            serve = functools.partial(library.pool_serve, pool, index % 2)
            name, arguments = f"gpugrid-copier-{index}", (serve, stream, pair)
            thread = threading.Thread(target=_serve, args=arguments, name=name, daemon=True)
            thread.start()
            self._threads.append(thread)
            self._pool = pool


def _serve(serve: Callable[..., None], stream: Stream, buffers: Bytes) -> None:
    with contextlib.suppress(RuntimeError):  # a broken device fails each copy, which lanes report
        stream.use()
    serve(stream.handle, *map(address, buffers))
