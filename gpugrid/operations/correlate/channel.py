"""One channel of a recording, and the part of it that is on a device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from gpugrid.data.buffers import Source
from gpugrid.pipeline.lane import Lane
from gpugrid.samples import SampleFormat


class Excerpt(NamedTuple):
    """Stored samples on a device. Those before them read as 0, and those after them as NaN."""

    raw: Any  # bytes
    format: SampleFormat
    samples: int
    first: int = 0  # the offset whose window starts with the first of them
    stored_channels: int = 1
    channel: int = 0


@dataclass(frozen=True)
class ChannelSamples:
    """The samples from `first` up to `samples` of one channel of a source."""

    source: Source
    format: SampleFormat
    origin: int  # where sample 0 starts in the source, in bytes
    samples: int
    stored_channels: int = 1
    index: int = 0
    first: int = 0

    @property
    def stride_bytes(self) -> int:
        return self.format.sample_bytes * self.stored_channels

    def extent(self, start: int, stop: int) -> tuple[int, int]:
        """The offset and size of the bytes that hold those samples, as far as they exist."""
        start, stop = (min(max(self.first, edge), self.samples) for edge in (start, stop))
        return self.origin + start * self.stride_bytes, (stop - start) * self.stride_bytes

    def upload(self, lane: Lane, start: int, stop: int, delay: int) -> Excerpt:
        """Those samples, where the window of offset n starts at sample n - `delay`."""
        offset, size = self.extent(start, stop)
        raw, count = lane.upload(self.source, offset, size), size // self.stride_bytes
        first = max(self.first, start) + delay
        return Excerpt(raw, self.format, count, first, self.stored_channels, self.index)
