"""The peers: bare TLS and TCP streams, and stock Dask with `direct=True`."""

import contextlib
import logging
import multiprocessing
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from distributed import Client, LocalCluster, Security
from numpy.typing import NDArray

from gpugrid.bench.network import Network
from gpugrid.config.network import Tls
from gpugrid.connect.tls import Credential
from gpugrid.data.buffers import as_bytes
from gpugrid.units import MIB

BARE_STREAMS = 4
_DASK_IN_FLIGHT = 4


@contextlib.contextmanager
def bare_tls(files: Tls, array: NDArray[Any], readers: int = 1) -> Iterator[Callable[[], object]]:
    """Gives a function that sends `array` to `readers` processes, a part on each stream."""
    data, credential = as_bytes(array).data, Credential(files, 0)
    size = data.nbytes // BARE_STREAMS
    credential.revoke(())

    def send(index: int) -> None:
        streams[index].sendall(data[index * size : (index + 1) * size])
        streams[index].recv(1)

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(60)
        arguments = files, listener.getsockname()[1], size, BARE_STREAMS // readers
        for _ in range(readers):
            reader = multiprocessing.get_context("spawn").Process(target=_receive, args=arguments)
            reader.start()
            stack.callback(reader.join)
        streams = [
            stack.enter_context(credential.server.wrap_socket(listener.accept()[0], True))
            for _ in range(BARE_STREAMS)
        ]
        threads = stack.enter_context(ThreadPoolExecutor(BARE_STREAMS))
        yield lambda: list(threads.map(send, range(BARE_STREAMS)))


def _receive(files: Tls, port: int, size: int, streams: int) -> None:
    context = Credential(files, 0).client

    def drain(_: int) -> None:
        buffer, left = memoryview(bytearray(16 * MIB)), size
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port))) as stream:
            while count := stream.recv_into(buffer[-left % buffer.nbytes :]):
                if not (left := left - count):
                    stream.sendall(b"!")
                    left = size

    with ThreadPoolExecutor(streams) as threads:
        list(threads.map(drain, range(streams)))


def bare_both_ways_s(network: Network, other: str, size_bytes: int) -> float:
    """The time for plain TCP to carry `size_bytes` each way at once, to the host `other`."""
    block, blocks = bytes(MIB), size_bytes // BARE_STREAMS // MIB

    def send(end: socket.socket) -> None:
        for _ in range(blocks):
            end.sendall(block)

    def receive(end: socket.socket) -> None:
        for _ in range(blocks):
            end.recv(MIB, socket.MSG_WAITALL)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4 * BARE_STREAMS) as threads:
        with network.on(other):
            listener = stack.enter_context(socket.create_server((network.addresses[other], 0)))
        began, moving = time.perf_counter(), list[Future[None]]()
        for here, there in BARE_STREAMS * [(send, receive), (receive, send)]:
            near = stack.enter_context(socket.create_connection(listener.getsockname()))
            far = stack.enter_context(listener.accept()[0])
            moving += threads.submit(here, near), threads.submit(there, far)
        for each in moving:
            each.result()
        return time.perf_counter() - began


@contextlib.contextmanager
def dask_direct() -> Iterator[Callable[[Callable[[Any], Any], Sequence[Any]], None]]:
    """Gives a `map` on a stock cluster with TLS, which scatters and gathers past the scheduler."""
    options: Any = {"host": "127.0.0.1", "protocol": "tls", "dashboard_address": None}
    options |= {"n_workers": 1, "threads_per_worker": 2, "silence_logs": logging.ERROR}
    security = Security.temporary()
    with (
        LocalCluster(security=security, **options) as cluster,
        Client(cluster, security=security, set_as_default=False) as client,
        ThreadPoolExecutor(_DASK_IN_FLIGHT) as threads,
    ):

        def round_trip(function: Callable[[Any], Any], array: Any) -> None:
            sent = client.scatter(array, direct=True, hash=False)
            client.gather(client.submit(function, sent, pure=False), direct=True)

        def map_all(function: Callable[[Any], Any], arrays: Sequence[Any]) -> None:
            list(threads.map(round_trip, [function] * len(arrays), arrays))

        yield map_all
