"""The end of a wire that asks: it reads and writes in pieces, on several wires at once."""

import contextlib
import itertools
import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import Self

from msgspec.structs import replace

from gpugrid.connect import Connection
from gpugrid.connect.reach import DIAL_S
from gpugrid.data.frames import SMALL_BYTES, Frames, allocate, section, sizes_of
from gpugrid.data.wire import Wire
from gpugrid.errors import InputError, JobError
from gpugrid.protocol import transfer
from gpugrid.protocol.transfer import Forget, Gone, Header, NotYet, Post, Read, WireReply, Write
from gpugrid.units import MIB

STREAMS = 4  # in each direction; one TLS stream keeps one core busy at each end
PIECE_BYTES = 16 * MIB  # each costs a round trip, and some Python at both ends
STALL_S = 10.0  # without a byte, before a wire is given up
PATIENCE_S = 30.0  # of failures in a row, before the other end is given up
_RETRY_S = 0.2


class TransferFailed(JobError):
    """The other end cannot be reached, or no longer has the data. The task can run again."""


class DataGone(TransferFailed):
    """The other end answers, but does not have the data."""


def dial(connection: Connection, timeout_s: float = DIAL_S, **request: str) -> Wire:
    """A wire to the scheduler or worker at the other end of `connection`."""
    return Wire(connection.take_over("gpugrid_wire", timeout_s, **request))


class DataClient:
    """Asks one server, for any number of threads. The pieces of transfers go in order of asking.

    `connect` returns a new wire, or None once it has arranged for one to be passed to `add`.
    """

    def __init__(self, connect: Callable[[], Wire | None], patience_s: float = PATIENCE_S) -> None:
        self._connect, self._patience_s = connect, patience_s
        self._idle: queue.LifoQueue[Wire] = queue.LifoQueue()
        self._down, self._up = (ThreadPoolExecutor(STREAMS, "gpugrid-wire") for _ in range(2))
        self._stall_s = STALL_S
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        for threads in (self._down, self._up):
            threads.shutdown(wait=False)
        self.hang_up()

    def add(self, wire: Wire) -> None:
        self._idle.put(wire)
        if self._is_closed:
            self.hang_up()

    def hang_up(self) -> None:
        """Close the wires that are not in use."""
        with contextlib.suppress(queue.Empty):
            while True:
                self._idle.get_nowait().close()

    def read(
        self,
        key: str,
        into: Frames,
        start: int = 0,
        cancelled: Callable[[], bool] = bool,
        piece_bytes: int = PIECE_BYTES,
    ) -> Iterator[int]:
        """Fill `into` with the bytes from `start` on. Yields how many are there, as that grows."""

        def piece(offset: int, parts: Frames, stop: Callable[[], bool]) -> None:
            self._ask(Read(key, start + offset, sum(sizes_of(parts))), (), parts, stop)

        return _in_pieces(self._down, piece, into, cancelled, piece_bytes)

    def fetch(self, key: str, sizes: list[int], cancelled: Callable[[], bool] = bool) -> Frames:
        deque(self.read(key, frames := allocate(sizes), 0, cancelled), maxlen=0)
        return frames

    def post(
        self, box: str, frames: Frames, attempt: str = "", cancelled: Callable[[], bool] = bool
    ) -> Frames:
        """The reply of the box's handler, which gets the message once however often wires fail."""
        key, sizes = secrets.token_hex(12), sizes_of(frames)

        def piece(offset: int, parts: Frames, stop: Callable[[], bool]) -> None:
            self._ask(Write(box, key, sizes, offset), parts, (), stop)

        if is_large := sum(sizes) > SMALL_BYTES:
            deque(_in_pieces(self._up, piece, frames, cancelled, PIECE_BYTES), maxlen=0)
        request = Post(box, key, sizes, attempt, is_first=True)
        answer, reply = self._ask(request, () if is_large else frames, (), cancelled)
        if isinstance(answer, WireReply) and sum(answer.sizes) > SMALL_BYTES:
            reply = self.fetch(key, answer.sizes, cancelled)
            self._ask(Forget(key), (), (), cancelled)
        return reply

    def _ask(
        self, request: Header, body: Frames, into: Frames, cancelled: Callable[[], bool]
    ) -> tuple[Header, Frames]:
        failing_since = None
        again = replace(request, is_first=False) if isinstance(request, Post) else request
        copies = itertools.chain([request], itertools.repeat(again))
        while not (cancelled() or self._is_closed):
            try:
                answer, received = self._try(next(copies), body, into)
            except (OSError, JobError) as error:
                self.hang_up()  # whatever broke this wire has likely broken those
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since >= self._patience_s:
                    raise TransferFailed(f"data could not be moved: {error}") from None
                time.sleep(_RETRY_S)
                continue
            match answer:
                case NotYet():
                    failing_since = None
                case Gone():
                    raise DataGone("the data is no longer there")
                case transfer.Refused(reason, is_input_error):
                    raise (InputError if is_input_error else JobError)(reason)
                case _:
                    return answer, received
        raise CancelledError

    def _try(self, request: Header, body: Frames, into: Frames) -> tuple[Header, Frames]:
        wire, stall_s = self._take(), self._stall_s
        try:
            wire.socket.settimeout(stall_s)
            wire.send(request, body)
            answer = wire.receive()
            if isinstance(answer, WireReply) and sum(answer.sizes) <= SMALL_BYTES:
                into = allocate(answer.sizes)
            elif not isinstance(answer, transfer.Done):
                into = ()
            wire.read_into(into)
        except BaseException as error:
            wire.close()
            if body and isinstance(error, TimeoutError):  # a slow link may still have been at it
                self._stall_s = min(2 * stall_s, 8 * STALL_S)
            raise
        self.add(wire)
        return answer, into

    def _take(self) -> Wire:
        with contextlib.suppress(queue.Empty):
            return self._idle.get_nowait()
        if wire := self._connect():
            return wire
        try:
            return self._idle.get(timeout=DIAL_S)
        except queue.Empty:
            raise TimeoutError("the job's home does not answer") from None


def _in_pieces(
    threads: ThreadPoolExecutor,
    move: Callable[[int, Frames, Callable[[], bool]], None],
    frames: Frames,
    cancelled: Callable[[], bool],
    piece_bytes: int,
) -> Iterator[int]:
    """No thread touches the frames once this has ended."""
    total, ended = sum(sizes_of(frames)), threading.Event()
    pieces = max(1, min(total // MIB, STREAMS), round(total / piece_bytes))
    step = max(1, -(-total // pieces))

    def one(offset: int) -> int:
        move(offset, section(frames, offset, step), lambda: ended.is_set() or cancelled())
        return min(offset + step, total)

    offsets = iter(range(0, total, step))
    # Enough to stay ahead of a later transfer, but a huge one does not shut the others out.
    pending = deque(threads.submit(one, at) for at in itertools.islice(offsets, 2 * STREAMS))
    try:
        while pending:
            done = pending[0].result()
            pending.popleft()
            pending.extend(threads.submit(one, at) for at in itertools.islice(offsets, 1))
            yield done
    finally:
        ended.set()
        wait([future for future in pending if not future.cancel()])
