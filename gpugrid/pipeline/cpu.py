"""The CPU back end: the device's memory is the host's."""

from typing import Any

import numpy as np

from gpugrid.buffers import Bytes
from gpugrid.messages import Backend
from gpugrid.units import MIB


class CpuStream:
    def use(self) -> None:
        pass

    def upload(self, target: Any, host: Bytes) -> None:
        target[:] = host

    def download(self, host: Bytes, array: Any) -> None:
        host[:] = array

    def wait(self) -> None:
        pass


class CpuDevice:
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

    def trim(self, keep_bytes: int) -> None:
        pass
