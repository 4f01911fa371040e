"""What the engine needs from a back end."""

from typing import Any, Protocol

from gpugrid.buffers import Bytes
from gpugrid.messages import Backend


class Stream(Protocol):
    """An ordered queue of copies and kernels. Copies return before they have happened."""

    def use(self) -> None:
        """Send this thread's kernels and allocations here."""

    def upload(self, target: Any, host: Bytes) -> None: ...

    def download(self, host: Bytes, array: Any) -> None: ...

    def wait(self) -> None:
        """Block until everything queued has happened."""


class Device(Protocol):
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

    def trim(self, keep_bytes: int) -> None:
        """Give cached memory back, if more than `keep_bytes` of it lies unused."""
