"""JSON objects, one a line: how the processes on a lender's machine talk."""

import json
import socket
from typing import Any

VERSION = 1
MAX_LINE_BYTES = 1 << 18

Message = dict[str, Any]


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._pending = b""

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def send(self, **message: object) -> bool:
        """False if the other side has gone or does not read."""
        try:
            self.socket.sendall(json.dumps({"version": VERSION, **message}).encode() + b"\n")
        except OSError:
            return False
        return True

    def receive(self) -> list[Message] | None:
        """The messages that one read completes; None once the other side is gone or talks junk."""
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return []
        except OSError:
            return None
        *complete, self._pending = (self._pending + data).split(b"\n")
        if not data or len(self._pending) > MAX_LINE_BYTES:
            return None
        try:
            messages = [json.loads(line) for line in complete]
        except (ValueError, RecursionError):
            return None
        known = all(isinstance(each, dict) and each.get("version") == VERSION for each in messages)
        return messages if known else None

    def wait(self) -> Message | None:
        """The next message on a blocking socket."""
        while (messages := self.receive()) == []:
            pass
        return messages[0] if messages else None


def to_parent() -> Channel:
    """The channel that a child of the agent gets as its standard input."""
    return Channel(socket.socket(fileno=0))
