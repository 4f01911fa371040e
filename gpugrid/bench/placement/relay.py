"""A network between two processes on loopback, which can be cut or stalled."""

import contextlib
import socket
import threading

from gpugrid.connect import parse_address


class Relay:
    """Forwards each connection that is made to its `address` to `target`."""

    def __init__(self, target: str, port: int = 0) -> None:
        self._target = parse_address(target)
        self._listener = socket.create_server(("127.0.0.1", port))
        self.address = f"{self._target.scheme}://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets: set[socket.socket] = set()
        self._hidden: set[socket.socket] = set()
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self) -> None:
        """Both ends of every connection learn at once that it is gone."""
        for sock in list(self._sockets):
            _hang_up(sock)

    def hide_hang_ups(self) -> None:
        """When one end of a present connection hangs up, the other is not told."""
        self._hidden = set(self._sockets)

    def stall(self) -> None:
        """Like a pulled cable: nothing passes, and no one is told."""
        self._flowing.clear()

    def flow(self) -> None:
        self._flowing.set()

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        _hang_up(self._listener)
        self._listener.close()
        self.cut()
        self.flow()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._join, args=(near,), daemon=True).start()

    def _join(self, near: socket.socket) -> None:
        where = self._target.host, self._target.port
        with near, contextlib.suppress(OSError), socket.create_connection(where) as far:
            self._sockets |= {near, far}
            back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
            back.start()
            self._pump(near, far)
            back.join()
            self._sockets -= {near, far}

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(2**20)) and self._flowing.wait():
                sink.sendall(data)
        self._flowing.wait()
        if source not in self._hidden:
            _hang_up(source)
            _hang_up(sink)


def _hang_up(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
