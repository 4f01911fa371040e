"""Threads that move a large array between ordinary memory, or a file, and the device.

The CPU must copy each byte through pinned memory, which takes many cores to keep up with the
link. Python runs several times slower than usual after such a copy, its caches being cold, and
on one thread at a time. So these threads do nothing else, in as few steps as can be.
"""

import itertools
import threading
import time
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from gpugrid.buffers import Bytes, Sink, Source
from gpugrid.pipeline.device import Device

_LEAST_PIECES = 4
_PAGE = 4096


class Transfer:
    """A device array of bytes, filled from `source` or written to `sink`, from `offset` on."""

    def __init__(
        self, array: Any, offset: int, source: Source | None = None, sink: Sink | None = None
    ) -> None:
        self.array, self.offset, self.source, self.sink = array, offset, source, sink
        self.error: BaseException | None = None
        # One entry for each piece: seconds in the source or sink, and waiting for the link.
        self.host_s: list[float] = []
        self.link_s: list[float] = []
        self.pieces = 0
        self.ended = itertools.count(1)
        self.running = threading.Lock()


class _Piece(NamedTuple):
    transfer: Transfer
    start: int
    size: int


class Copiers:
    """Each has two pinned buffers: the CPU works on one while the link works on the other."""

    def __init__(self, device: Device, count: int, buffer_bytes: int) -> None:
        self.buffer_bytes = buffer_bytes
        self._device, self._count = device, count
        self._queue: SimpleQueue[_Piece | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []

    def run(self, transfer: Transfer) -> None:
        """Returns or raises once nothing touches the array or the sink any more."""
        size = transfer.array.size
        step = min(self.buffer_bytes, _PAGE * -(-size // (_LEAST_PIECES * _PAGE)))
        starts = range(0, size, step)
        transfer.pieces = len(starts)
        self._grow(len(starts))
        transfer.running.acquire()
        for start in starts:
            self._queue.put(_Piece(transfer, start, min(step, size - start)))
        transfer.running.acquire()
        if transfer.error:
            raise transfer.error

    def close(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _grow(self, most: int) -> None:
        with self._lock:
            for _ in range(min(most, self._count - len(self._threads))):
                copier = _Copier(self._device, self.buffer_bytes)
                name = f"gpugrid-copier-{len(self._threads)}"
                thread = threading.Thread(
                    target=copier.serve, args=(self._queue,), name=name, daemon=True
                )
                thread.start()
                self._threads.append(thread)


class _Copier:
    def __init__(self, device: Device, buffer_bytes: int) -> None:
        self._device, self._buffer_bytes = device, buffer_bytes
        self._stream = device.stream()
        self._buffers: list[Bytes] = []  # for the next piece, and for the one on the link

    def serve(self, queue: SimpleQueue[_Piece | None]) -> None:
        sent: _Piece | None = None
        while True:
            try:
                if (piece := queue.get(block=sent is None)) is None:
                    break
            except Empty:
                piece = None
            self._step(sent, piece)
            sent = piece
        self._step(sent, None)

    def _step(self, sent: _Piece | None, piece: _Piece | None) -> None:
        stages = (self._read, piece), (self._wait, sent), (self._send, piece), (self._write, sent)
        for stage, subject in stages:
            if subject:
                try:
                    stage(*subject)
                except BaseException as error:
                    subject.transfer.error = subject.transfer.error or error
        if sent and next(sent.transfer.ended) == sent.transfer.pieces:
            sent.transfer.running.release()
        self._buffers.reverse()

    def _read(self, transfer: Transfer, start: int, size: int) -> None:
        if not self._buffers:  # late, and here, where a failure has someone to go to
            self._stream.use()
            both = self._device.pinned(2 * self._buffer_bytes)
            self._buffers = [both[: self._buffer_bytes], both[self._buffer_bytes :]]
        if transfer.source and not transfer.error:
            began = time.perf_counter()
            transfer.source.read_into(transfer.offset + start, self._buffers[0][:size])
            transfer.host_s.append(time.perf_counter() - began)

    def _wait(self, transfer: Transfer, start: int, size: int) -> None:
        began = time.perf_counter()
        self._stream.wait()
        transfer.link_s.append(time.perf_counter() - began)

    def _send(self, transfer: Transfer, start: int, size: int) -> None:
        if transfer.error:
            return
        if transfer.source:
            self._stream.upload(transfer.array, self._buffers[0][:size], start)
        else:
            self._stream.download(self._buffers[0][:size], transfer.array, start)

    def _write(self, transfer: Transfer, start: int, size: int) -> None:
        if transfer.sink and not transfer.error:
            began = time.perf_counter()
            transfer.sink.write(transfer.offset + start, self._buffers[1][:size])
            transfer.host_s.append(time.perf_counter() - began)
