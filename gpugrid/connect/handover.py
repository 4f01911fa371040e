"""Takes a connection away from Dask's event loop, so that bulk data needs no port of its own.

This reaches into Dask's and Tornado's streams; every test of the data layer depends on it.
"""

import contextlib
import socket
import threading
from collections.abc import Callable
from typing import Any

from distributed import Status

from gpugrid.connect.connection import pack
from gpugrid.connect.tls import subject


def hand_over(comm: Any, serve: Callable[[socket.socket, str | None], None]) -> Status:
    """For a Dask handler to return, in answer to `Connection.take_over`.

    A new thread calls `serve` with the blocking socket and the name in the caller's certificate.
    """
    stream = comm.stream
    connection: socket.socket = stream.socket
    certificate = comm.extra_info.get("peercert")
    stream.close_fd = lambda: None
    comm.abort()

    def run() -> None:
        with contextlib.suppress(OSError):
            connection.setblocking(True)
            connection.sendall(pack({"status": "OK"}))
        serve(connection, subject(certificate) if certificate else None)

    threading.Thread(target=run, name="gpugrid-wire", daemon=True).start()
    return Status.dont_reply
