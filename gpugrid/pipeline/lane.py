"""One slot of the ring: a thread's stream, its pinned buffer, and the plans it keeps."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpugrid.buffers import Bytes, Memory, Sink, Source
from gpugrid.pipeline.copiers import Copiers, Transfer
from gpugrid.pipeline.device import Device

T = TypeVar("T")

_KEPT = 8


class Lane:
    """Used by one thread at a time. Device arrays passed in are C-contiguous."""

    def __init__(self, device: Device, index: int, copiers: Copiers) -> None:
        self.device = device
        self.index = index
        self.xp = device.xp
        self.stream = device.stream()
        self.read_s = self.write_s = 0.0  # spent in sources and sinks so far
        self._helped_s = 0.0  # the copiers' time for this lane, less its wait for them
        self._copiers = copiers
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
        elif size > self._copiers.buffer_bytes:
            self.read_s += self._hand_over(Transfer(target, offset, source=source))
        elif size:
            if self._staging_in_use:
                self.wait()  # the last upload may still be reading the buffer
            self._read(source, offset, staged := self._stage(size))
            self.stream.upload(target, staged)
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
        elif size > self._copiers.buffer_bytes:
            self.write_s += self._hand_over(Transfer(data, offset, sink=sink))
        elif size:
            # The stream orders this copy after any upload from the same buffer.
            self.stream.download(staged := self._stage(size), data)
            self.wait()
            self._write(sink, offset, staged)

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

    def clock_s(self) -> float:
        """A clock that also counts the copiers' time, as read_s and write_s do."""
        return time.perf_counter() + self._helped_s

    def _hand_over(self, transfer: Transfer) -> float:
        """Returns the seconds spent in the source or sink."""
        self.wait()  # the copiers' streams know nothing of this one's kernels
        began = time.perf_counter()
        self._copiers.run(transfer)
        host_s = sum(transfer.host_s)
        self._helped_s += host_s + sum(transfer.link_s) - (time.perf_counter() - began)
        return host_s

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
            self._staging = self.device.pinned(self._copiers.buffer_bytes)
        return self._staging[:size]
