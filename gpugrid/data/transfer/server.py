"""The end of a wire that answers: it offers frames, and hands messages to their boxes."""

import contextlib
import logging
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from gpugrid.data.frames import SMALL_BYTES, Frames, allocate, section, sizes_of
from gpugrid.data.wire import Wire
from gpugrid.errors import GridError, InputError
from gpugrid.protocol.roles import Peer
from gpugrid.protocol.transfer import (
    Done,
    Forget,
    Gone,
    Header,
    NotYet,
    Post,
    Read,
    Refused,
    WireReply,
    Write,
)

log = logging.getLogger("gpugrid.data")

WAIT_S = 2.0  # before it answers NotYet
SILENT_S = 120.0  # the other end closes an unused wire sooner
_KEEP_S = 120.0  # longer than the other end goes on trying


@dataclass(frozen=True)
class PostedMessage:
    """What a box's handler is given."""

    frames: Frames
    sender: Peer
    attempt: str  # the same for all messages from one run of a task


Handler: TypeAlias = Callable[[PostedMessage], Frames]
# Finds the frames that a Read names, or None. It raises TimeoutError if they are still arriving,
# and GridError if they are lost for good.
Finder: TypeAlias = Callable[[Read], Frames | None]
_Answer: TypeAlias = tuple[Header, Frames]


class _Exchange:
    """One message and its reply. Any request may come twice, even on two wires at once."""

    def __init__(self, box: str, sizes: list[int]) -> None:
        self.box, self.used_at = box, 0.0
        self.reply: Frames = ()
        self._frames, self._missing = allocate(sizes), sum(sizes)
        self._changed = threading.Condition()
        self._writers: dict[int, Wire] = {}
        self._written: set[int] = set()
        self._is_taken = False
        self._answer: WireReply | Refused | None = None

    def write(self, wire: Wire, offset: int) -> None:
        with self._changed:
            # A wire that its sender gave up must not write once the handler has the frames.
            while earlier := self._writers.get(offset):
                earlier.cut()
                self._changed.wait()
            if is_new := offset not in self._written:
                self._writers[offset] = wire
        if not is_new:
            return wire.skip()
        size, arrived = wire.unread, False
        try:
            wire.read_into(section(self._frames, offset, size))
            arrived = True
        finally:
            with self._changed:
                del self._writers[offset]
                if arrived:
                    self._written.add(offset)
                    self._missing -= size
                self._changed.notify_all()

    def post(self, handle: Callable[[Frames], Frames]) -> _Answer:
        with self._changed:
            if self._missing:
                return Gone(), ()
            is_first, self._is_taken = not self._is_taken, True
            frames, self._frames = self._frames, ()
        if is_first:
            self._handle(handle, frames)
        with self._changed:
            answer = self._changed.wait_for(lambda: self._answer, WAIT_S)
        is_small = isinstance(answer, WireReply) and sum(answer.sizes) <= SMALL_BYTES
        return answer or NotYet(), self.reply if is_small else ()

    def _handle(self, handle: Callable[[Frames], Frames], frames: Frames) -> None:
        answer: WireReply | Refused
        try:
            self.reply = handle(frames)
            answer = WireReply(sizes_of(self.reply))
        except GridError as error:
            answer = Refused(str(error), isinstance(error, InputError))
        except Exception as error:
            log.exception("a message could not be handled")
            answer = Refused(f"a message could not be handled: {error!r}", False)
        with self._changed:
            self._answer = answer
            self._changed.notify_all()


class DataServer:
    """Answers any number of wires, each in the thread that calls `serve`."""

    def __init__(self) -> None:
        self.offers: dict[str, Frames] = {}
        self.finders: list[Finder] = [lambda request: self.offers.get(request.key)]
        self.boxes: dict[str, Handler] = {}
        # Asked about each request of one who is not a member. What it refuses seems to have gone.
        self.allows: Callable[[Peer, Read | Write | Post], bool] = lambda peer, request: False
        self.sent_bytes = 0  # in answer to Reads
        self._lock = threading.Lock()
        self._exchanges = OrderedDict[tuple[Peer, str], _Exchange]()  # by sender and id
        self._of_box = defaultdict[str, set[tuple[Peer, str]]](set)

    def serve(self, wire: Wire) -> None:
        """Until the wire fails or falls silent. Then it is closed."""
        with contextlib.suppress(OSError), contextlib.closing(wire):
            wire.socket.settimeout(SILENT_S)
            settled = None
            while True:
                request = wire.receive()
                if settled:  # this request shows that the answer has arrived
                    with self._lock:
                        self._drop((wire.peer, settled))
                settled = self._reply(wire, request)

    def _reply(self, wire: Wire, request: Header) -> str | None:
        """Returns the id of a message that no one will ask about once this answer has arrived."""
        answer, body = self._answer(wire, request)
        wire.send(answer, body)
        is_whole = isinstance(answer, WireReply) and answer.sizes == sizes_of(body)
        return request.id if is_whole and isinstance(request, Post) and request.is_first else None

    def close_box(self, box: str) -> None:
        with self._lock:
            self.boxes.pop(box, None)
            for key in self._of_box.pop(box, ()):
                del self._exchanges[key]

    def _drop(self, key: tuple[Peer, str]) -> None:
        """The caller has the lock."""
        if dropped := self._exchanges.pop(key, None):
            self._of_box[dropped.box].remove(key)

    def _answer(self, wire: Wire, request: Header) -> _Answer:
        match request:
            case Read():
                return self._read(wire.peer, request)
            case Write() if found := self._exchange(wire.peer, request):
                found[0].write(wire, request.offset)
                return Done(), ()
            case Post() if found := self._exchange(wire.peer, request):
                exchange, handler = found
                if wire.unread:
                    exchange.write(wire, 0)
                return exchange.post(
                    lambda got: handler(PostedMessage(got, wire.peer, request.attempt))
                )
            case Forget():
                if forgotten := self._exchanges.get((wire.peer, request.id)):
                    forgotten.reply = ()
                return Done(), ()
        wire.skip()
        return Gone(), ()

    def _read(self, peer: Peer, request: Read) -> _Answer:
        with self._lock:
            frames = self._use(key).reply if (key := (peer, request.key)) in self._exchanges else ()
        try:
            if not frames and (peer.is_member or self.allows(peer, request)):
                frames = next(filter(None, (find(request) for find in self.finders)), ())
        except TimeoutError:
            return NotYet(), ()
        except GridError as error:
            return Refused(str(error), False), ()
        parts = section(frames, request.offset, request.size)
        if sum(sizes_of(parts)) != request.size:
            return Gone(), ()
        with self._lock:
            self.sent_bytes += request.size
        return Done(), parts

    def _exchange(self, peer: Peer, request: Write | Post) -> tuple[_Exchange, Handler] | None:
        if not (peer.is_member or self.allows(peer, request)):
            return None
        with self._lock:
            if not (handler := self.boxes.get(request.box)):
                return None
            if (key := (peer, request.id)) not in self._exchanges:
                self._exchanges[key] = _Exchange(request.box, request.sizes)
                self._of_box[request.box].add(key)
            return self._use(key), handler

    def _use(self, key: tuple[Peer, str]) -> _Exchange:
        """Also drops the exchanges that no one can still ask about."""
        exchange = self._exchanges[key]
        exchange.used_at = now = time.monotonic()
        self._exchanges.move_to_end(key)
        while next(iter(self._exchanges.values())).used_at < now - _KEEP_S:
            self._drop(next(iter(self._exchanges)))
        return exchange
