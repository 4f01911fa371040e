"""The CPU back end: the device's memory is the host's."""

import contextlib
import time
from typing import Any

import numpy as np

from gpugrid.data.buffers import Bytes, address
from gpugrid.protocol.messages import Backend
from gpugrid.units import MIB


class CpuEvent:
    """An Event that has happened as soon as it is made."""

    def __init__(self) -> None:
        self._at = time.perf_counter()

    def wait(self) -> None:
        pass

    def seconds_since(self, earlier: "CpuEvent") -> float:
        return self._at - earlier._at


class CpuStream:
    """A Stream that does everything at once."""

    handle = 0

    def use(self) -> None:
        pass

    def using(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def mark(self) -> CpuEvent:
        return CpuEvent()

    def follow(self, event: CpuEvent) -> None:
        pass

    def upload(self, target: Any, host: Bytes, start: int = 0) -> None:
        target[start : start + host.size] = host

    def download(self, host: Bytes, array: Any, start: int = 0) -> None:
        host[:] = array[start : start + host.size]

    def has_drained(self) -> bool:
        return True

    def wait(self) -> None:
        pass


class CpuDevice:
    """The CPU as a Device."""

    backend: Backend = "cpu"
    model = "CPU"
    xp: Any = np
    memory_bytes = 384 * MIB
    is_host = True

    def facts(self) -> dict[str, Any]:
        return {}

    def stream(self) -> CpuStream:
        return CpuStream()

    def pinned(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def is_pinned(self, host: Bytes) -> bool:
        return True

    def address(self, array: Any) -> int:
        return address(array)

    def copy_calls(self) -> tuple[int, ...]:
        return ()  # nothing here needs copying

    def trim(self, keep_bytes: int) -> None:
        pass

    def forget_plans(self, keep_bytes: int) -> None:
        pass

    def default_stream(self) -> CpuStream:
        return self.stream()

    def fault(self) -> str | None:
        return None
