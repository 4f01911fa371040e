"""32-point FFTs from pinned memory to pinned memory: our pipeline, one stream, and the link."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.bench.report import check_close, fill_with_noise
from gpugrid.data.buffers import Memory
from gpugrid.operations.fft.cuda import CudaKernels
from gpugrid.operations.fft.spec import Spec
from gpugrid.pipeline.engine import Engine
from gpugrid.pipeline.lane import Lane
from gpugrid.samples import SampleFormat
from gpugrid.units import MIB

SIZE = 32
SPEC = Spec(SIZE, SIZE, SampleFormat("float", 4, is_complex=True))
FRAME_BYTES = SPEC.frame_bytes

Timing = tuple[float, NDArray[np.float64]]  # GB/s, and each chunk's latency in seconds


class PinnedArrays:
    """An input and an output in pinned memory, and ways to time the transform between them."""

    def __init__(self, engine: Engine, size_bytes: int) -> None:
        self.engine, self.size_bytes = engine, size_bytes
        self.input, self.output = (engine.device.pinned(size_bytes) for _ in range(2))
        fill_with_noise(self.input.view(np.complex64))
        self._kernels = engine.submit(lambda lane: CudaKernels(SPEC, lane)).result()

    def link_gbps(self) -> float:
        """Each way, with uploads and downloads queued on two streams and no kernel."""
        device, step = self.engine.device, min(64 * MIB, self.size_bytes)
        up, down = device.stream(), device.stream()
        first, second = (device.xp.empty(step, np.uint8) for _ in range(2))
        starts = range(0, self.size_bytes - step + 1, step)
        began = time.perf_counter()
        for start in starts:
            up.upload(first, self.input[start : start + step])
            down.download(self.output[start : start + step], second)
        up.wait()
        down.wait()
        return len(starts) * step / (time.perf_counter() - began) / 1e9

    def one_stream(self, chunk_bytes: int, passes: int, rate_gbps: float | None = None) -> Timing:
        """Upload, cuFFT and download of one chunk after another."""
        from cupy.cuda import cufft

        plan = cufft.Plan1d(SIZE, cufft.CUFFT_C2C, chunk_bytes // FRAME_BYTES)
        buffer = self.engine.xp.empty(chunk_bytes, np.uint8)

        def run(lane: Lane) -> Timing:
            clock = _Clock(self.size_bytes, chunk_bytes, passes, rate_gbps)
            for index in clock.indices:
                start, arrived = clock.arrival(index)
                lane.stream.upload(buffer, self.input[start : start + chunk_bytes])
                plan.fft(buffer, buffer, cufft.CUFFT_FORWARD)
                lane.stream.download(self.output[start : start + chunk_bytes], buffer)
                lane.wait()
                clock.latencies[index] = time.perf_counter() - arrived
            return clock.timing()

        return self._checked(lambda: self.engine.submit(run).result())

    def pipeline(
        self,
        chunk_bytes: int,
        passes: int,
        rate_gbps: float | None = None,
    ) -> Timing:
        source, sink = Memory(self.input), Memory(self.output)

        def run() -> Timing:
            clock = _Clock(self.size_bytes, chunk_bytes, passes, rate_gbps)

            def step(lane: Lane, index: int) -> None:
                start, arrived = clock.arrival(index)
                frames = chunk_bytes // FRAME_BYTES
                rows, _ = self._kernels.rows(lane, source, start, chunk_bytes, frames)
                lane.download(rows, sink, start)
                lane.then(lambda: clock.latencies.put(index, time.perf_counter() - arrived))

            queued = self.engine.should_queue(
                chunk_bytes, len(clock.indices), source.data, sink.data
            )
            self.engine.run(step, clock.indices, item_bytes=2 * chunk_bytes, queued=queued)
            return clock.timing()

        return self._checked(run)

    def _checked(self, run: Any) -> Timing:
        head = slice(MIB // 2)
        self.output[head] = 0
        timing: Timing = run()
        expected = np.fft.fft(self.input[head].view(np.complex64).reshape(-1, SIZE))
        check_close("the spectrum", self.output[head].view(np.complex64), expected.ravel())
        return timing


class _Clock:
    def __init__(self, size_bytes: int, chunk_bytes: int, passes: int, rate_gbps: float | None):
        self._chunk_bytes, self._per_pass = chunk_bytes, size_bytes // chunk_bytes
        self._period_s = chunk_bytes / rate_gbps / 1e9 if rate_gbps else 0.0
        self.indices = range(passes * self._per_pass)
        self.latencies = np.zeros(len(self.indices))
        self._began = time.perf_counter()

    def arrival(self, index: int) -> tuple[int, float]:
        """Waits for the chunk. Returns its offset, and when it arrived."""
        arrived = time.perf_counter()
        if self._period_s:
            arrived = self._began + index * self._period_s
            if (early_s := arrived - time.perf_counter()) > 0:
                time.sleep(early_s)
        return index % self._per_pass * self._chunk_bytes, arrived

    def timing(self) -> Timing:
        size = len(self.indices) * self._chunk_bytes
        return size / (time.perf_counter() - self._began) / 1e9, self.latencies
