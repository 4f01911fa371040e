"""One slot of the ring: a thread's stream, its pinned buffer, and the plans it keeps."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpugrid.buffers import Bytes, Memory, Sink, Source
from gpugrid.pipeline.device import Device

T = TypeVar("T")

_KEPT = 8


class Lane:
    """Used by one thread at a time. Device arrays passed in are C-contiguous."""

    def __init__(self, device: Device, index: int, staging_bytes: int) -> None:
        self.device = device
        self.index = index
        self.xp = device.xp
        self.stream = device.stream()
        self.read_s = self.write_s = 0.0  # spent in sources and sinks so far
        self._staging_bytes = staging_bytes
        self._staging: Bytes | None = None
        self._staging_in_use = False
        self._kept: OrderedDict[Hashable, Any] = OrderedDict()

    def upload(self, source: Source, offset: int, size: int) -> Any:
        """Those bytes as a device array. Do not write to it: on the CPU it may be the source."""
        if self.device.is_host and (view := source.view(offset, size)) is not None:
            return view
        target = self.xp.empty(size, np.uint8)
        self.upload_into(target, source, offset)
        return target

    def upload_into(self, target: Any, source: Source, offset: int) -> None:
        """Fill a device array of bytes. Kernels queued on this lane afterwards see the data."""
        size = target.size
        if self.device.is_host:
            self._read(source, offset, target)
        elif (view := source.view(offset, size)) is not None and self.device.is_pinned(view):
            self.stream.upload(target, view)
        else:
            for start in range(0, size, self._staging_bytes):
                if self._staging_in_use:
                    self.wait()  # the last upload may still be reading the buffer
                piece = self._stage(size - start)
                self._read(source, offset + start, piece)
                self.stream.upload(target[start : start + piece.size], piece)
                self._staging_in_use = True

    def download(self, array: Any, sink: Sink, offset: int) -> None:
        """Write a device array to `sink` once the kernels queued on this lane have run."""
        data = array.reshape(-1).view(np.uint8)
        size = data.size
        if self.device.is_host:
            self._write(sink, offset, data)
        elif (view := sink.view(offset, size)) is not None and self.device.is_pinned(view):
            self.stream.download(view, data)
            self.wait()
        else:
            for start in range(0, size, self._staging_bytes):
                # The stream orders this copy after any upload from the same buffer.
                piece = self._stage(size - start)
                self.stream.download(piece, data[start : start + piece.size])
                self.wait()
                self._write(sink, offset + start, piece)

    def fetch(self, array: Any) -> NDArray[Any]:
        """A device array as a NumPy array."""
        if self.device.is_host:
            return np.asarray(array)
        host = np.empty(array.shape, array.dtype)
        self.download(array, Memory(host), 0)
        return host

    def wait(self) -> None:
        self.stream.wait()
        self._staging_in_use = False

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something small that belongs to this stream, such as a plan. The last few are reused."""
        if key not in self._kept:
            if len(self._kept) == _KEPT:
                self.wait()  # a queued kernel may still use the oldest
                self._kept.popitem(last=False)
            self._kept[key] = make()
        self._kept.move_to_end(key)
        value: T = self._kept[key]
        return value

    def forget(self, key: Hashable) -> None:
        self.wait()
        del self._kept[key]

    def _read(self, source: Source, offset: int, out: Bytes) -> None:
        start = time.perf_counter()
        source.read_into(offset, out)
        self.read_s += time.perf_counter() - start

    def _write(self, sink: Sink, offset: int, data: Bytes) -> None:
        start = time.perf_counter()
        sink.write(offset, data)
        self.write_s += time.perf_counter() - start

    def _stage(self, size: int) -> Bytes:
        if self._staging is None:  # late: pinning is slow, and small jobs use few lanes
            self._staging = self.device.pinned(self._staging_bytes)
        return self._staging[:size]
