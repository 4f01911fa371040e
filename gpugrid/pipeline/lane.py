"""One slot of the ring: a thread's stream, its pinned buffer, and the plans it keeps."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.buffers import Bytes, Memory, Sink, Source
from gpugrid.data.recent import Recent
from gpugrid.pipeline.copiers import Copiers, Spent
from gpugrid.pipeline.device import Device
from gpugrid.units import MIB

T = TypeVar("T")

_COPIERS_ABOVE_BYTES = 4 * MIB  # a smaller copy is not worth waking them


class Lane:
    """One thread's way to and from the device. Device arrays passed in are C-contiguous."""

    most_kept = 8

    def __init__(self, device: Device, index: int, staging_bytes: int, copiers: Copiers) -> None:
        self.device = device
        self.index = index
        self.xp = device.xp
        self.stream = device.stream()
        self.run_number = 0  # of the `Engine.run` that it serves, or 0
        self.read_s = self.write_s = 0.0  # spent in sources and sinks so far
        self._helped_s = 0.0  # the copiers' time for this lane, less its wait for them
        self._staging_bytes, self._copiers = staging_bytes, copiers
        self._staging: Bytes | None = None
        self._staging_in_use = False
        self._kept = Recent[Any](
            self.most_kept, self.stream.wait
        )  # a queued kernel may still use one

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
            return self._read(source, offset, target)
        if (view := source.view(offset, size)) is not None and self.device.is_pinned(view):
            return self.stream.upload(target, view)
        if size > _COPIERS_ABOVE_BYTES:
            done = 0
            for places in source.regions(offset, size) if view is None else [[view]]:
                count = sum(each.size for each in places)
                part = target if count == size else target[done : done + count]
                if not (spent := self._helped(self._copiers.upload, part, places)):
                    break
                self.read_s, done = self.read_s + spent.host_s, done + count
            if done == size:
                return None
        for start in range(0, size, self._staging_bytes):
            if self._staging_in_use:
                self.wait()  # the last upload may still be reading the buffer
            self._read(source, offset + start, staged := self._stage(size - start))
            self.stream.upload(target, staged, start)
            self._staging_in_use = True
        return None

    def download(self, array: Any, sink: Sink, offset: int) -> None:
        """Write a device array to `sink` once the kernels queued on this lane have run."""
        data = array.reshape(-1).view(np.uint8)
        size = data.size
        if self.device.is_host:
            return self._write(sink, offset, data)
        if (view := sink.view(offset, size)) is not None and self.device.is_pinned(view):
            self.stream.download(view, data)
            return self.wait()
        is_large = size > _COPIERS_ABOVE_BYTES and view is not None
        if is_large and (spent := self._helped(self._copiers.download, view, data)):
            self.write_s += spent.host_s
            return None
        for start in range(0, size, self._staging_bytes):
            # The stream orders this copy after any upload from the same buffer.
            self.stream.download(staged := self._stage(size - start), data, start)
            self.wait()
            self._write(sink, offset + start, staged)
        return None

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
        """The cached value for `key` that belongs to this lane's stream: a plan, for instance."""
        value: T = self._kept.use(key, make)
        return value

    def then(self, finish: Callable[[], T]) -> T:
        """For a step to return: what `finish` gives once the step's downloads have happened."""
        return finish()

    def clock_s(self) -> float:
        """A clock that also counts the copiers' time, as read_s and write_s do."""
        return time.perf_counter() + self._helped_s

    def _helped(self, copy: Callable[..., Spent | None], *ends: Any) -> Spent | None:
        self.wait()  # the copiers' streams know nothing of this one's kernels
        began = time.perf_counter()
        if spent := copy(*ends, self.run_number):
            self._helped_s += sum(spent) - (time.perf_counter() - began)
        return spent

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


class Shared(Generic[T]):
    """The last few things that lanes have put on the device, each by the first to need it."""

    def __init__(self, most: int) -> None:
        self._lock = threading.Lock()
        self._slots = Recent[tuple[threading.Lock, list[T]]](most)

    def get(self, lane: Lane, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            lock, made = self._slots.use(key, lambda: (threading.Lock(), []))
        with lock:
            if not made:
                value = make()
                lane.wait()  # other lanes' streams will read it
                made.append(value)
            return made[0]
