"""What the engine needs from a back end."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from gpugrid.data.buffers import Bytes
from gpugrid.protocol.messages import Backend


class Event(Protocol):
    """A point in a stream's queue."""

    def wait(self) -> None:
        """Sleep until the stream has got there."""

    def seconds_since(self, earlier: Any) -> float:
        """The time between two events that have happened, by the device's clock."""


class Stream(Protocol):
    """An ordered queue of copies and kernels. Copies return before they have happened."""

    handle: int  # for the device's copy_calls

    def use(self) -> None:
        """Send this thread's kernels and allocations here."""

    def using(self) -> AbstractContextManager[object]:
        """As `use`, for the length of a `with` block."""

    def mark(self) -> Event: ...

    def follow(self, event: Any) -> None:
        """What is queued from now on waits for another stream's event."""

    def upload(self, target: Any, host: Bytes, start: int = 0) -> None:
        """Copy all of `host` into a device array of bytes, from `start` on."""

    def download(self, host: Bytes, array: Any, start: int = 0) -> None: ...

    def has_drained(self) -> bool: ...

    def wait(self) -> None:
        """Block until everything queued has happened."""


class Device(Protocol):
    """A GPU, or the CPU, as the engine uses it."""

    backend: Backend
    model: str
    xp: Any  # the array module: CuPy or NumPy
    memory_bytes: int  # what the chunks in flight may take together
    is_host: bool  # its arrays are host memory, so nothing needs staging

    def facts(self) -> dict[str, Any]:
        """The fields of a DeviceReport that only some back ends have."""

    def stream(self) -> Stream: ...

    def pinned(self, size: int) -> Bytes:
        """Host memory that copies can use without the CPU."""

    def is_pinned(self, host: Bytes) -> bool: ...

    def address(self, array: Any) -> int: ...

    def copy_calls(self) -> tuple[int, ...]:
        """The addresses of C functions like cuMemcpyHtoDAsync, its twin and cuStreamSynchronize."""

    def trim(self, keep_bytes: int) -> None:
        """Give cached memory back, if more than `keep_bytes` of it lies unused."""

    def forget_plans(self, keep_bytes: int) -> None:
        """Drop this thread's cached FFT plans, if they hold more than `keep_bytes`."""

    def default_stream(self) -> Stream:
        """The one that every library uses unless told otherwise. Ours never wait for it."""

    def fault(self) -> str | None:
        """The error that has made the device useless to this process for good, if any."""
