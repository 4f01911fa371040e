"""Typed messages, a line of JSON each: how the processes on a lender's machine talk."""

import json
import socket
from typing import Any, Generic, Literal, TypeVar

import msgspec

MAX_LINE_BYTES = 1 << 18

T = TypeVar("T")


class Message(msgspec.Struct, frozen=True, kw_only=True, tag_field="op", tag=str.lower):
    """The base of all local messages. A class's name is on the wire, as `op`."""

    version: Literal[1] = 1


class Channel(Generic[T]):
    """A socket that sends any message, and receives those of `kind`, a class or a union."""

    def __init__(self, sock: socket.socket, kind: Any) -> None:
        self.socket, self._kind, self._pending = sock, kind, b""

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def send(self, message: Message) -> bool:
        """False if the other side has gone or does not read."""
        try:  # through `json`, because an endless pause is written as Infinity
            self.socket.sendall(json.dumps(msgspec.to_builtins(message)).encode() + b"\n")
        except OSError:
            return False
        return True

    def receive(self) -> list[T] | None:
        """The messages that one read completes; None once the other side is gone or talks junk."""
        try:
            data = self.socket.recv(1 << 16)
            *complete, self._pending = (self._pending + data).split(b"\n")
            messages = [msgspec.convert(json.loads(line), self._kind) for line in complete]
        except BlockingIOError:
            return []
        except (OSError, ValueError, RecursionError, msgspec.ValidationError):
            return None
        return messages if data and len(self._pending) <= MAX_LINE_BYTES else None

    def wait(self) -> T | None:
        """The next message on a blocking socket."""
        while (messages := self.receive()) == []:
            pass
        return messages[0] if messages else None


def to_parent(kind: Any) -> Channel[Any]:
    """The channel that a child of the agent gets as its standard input."""
    return Channel(socket.socket(fileno=0), kind)
