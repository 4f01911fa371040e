import contextlib
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from gpugrid.buffers import Memory
from gpugrid.pipeline.copiers import Copiers
from gpugrid.pipeline.cpu import CpuDevice
from gpugrid.pipeline.engine import MAX_LANES, STAGING_BYTES, Engine, EngineOptions
from gpugrid.pipeline.lane import Lane
from gpugrid.units import MIB


class LateStream:
    """Like a CUDA stream at its worst: no copy happens until someone waits."""

    def __init__(self):
        self.queue = []

    def use(self):
        pass

    def upload(self, target, host, start=0):
        self.queue.append((target[start : start + host.size], host))

    def download(self, host, array, start=0):
        self.queue.append((host, array[start : start + host.size]))

    def wait(self):
        while self.queue:
            target, source = self.queue.pop(0)
            target[:] = source


class LateDevice(CpuDevice):
    is_host = False
    pinned_bytes = 0

    def stream(self):
        return LateStream()

    def pinned(self, size):
        self.pinned_bytes += size
        return super().pinned(size)

    def is_pinned(self, host):
        return False


def copy_through(engine, size, chunk):
    sent = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)
    received = np.zeros_like(sent)

    def step(lane, start):
        array = lane.upload(Memory(sent), start, min(chunk, size - start))
        lane.download(array, Memory(received), start)

    engine.run(step, range(0, size, chunk))
    return np.array_equal(sent, received)


@pytest.mark.parametrize("chunk", [1000_003, 2 * STAGING_BYTES + 5])
def test_bytes_come_back_as_they_went_also_in_chunks_larger_than_a_buffer(engine, chunk):
    assert copy_through(engine, 40 * MIB + 1, chunk)


@pytest.mark.parametrize("size", [1000, 4096, 4097, 50_000])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_buffer_is_not_refilled_before_its_copy_has_ended(size, threads):
    sent = np.frombuffer(np.random.default_rng(0).bytes(5 * size), np.uint8)
    with contextlib.closing(Copiers(device := LateDevice(), threads, 4096)) as copiers:
        lane = Lane(device, 0, copiers)
        arrays = [lane.upload(Memory(sent), start, size) for start in range(0, sent.size, size)]
        assert np.array_equal(np.concatenate([lane.fetch(array) for array in arrays]), sent)


def test_pinned_memory_is_reused_and_bounded_whatever_the_core_count():
    class Crowded(Memory):  # holds each reader until every thread is one
        def read_into(self, offset, out):
            together.wait()

    device, together = LateDevice(), threading.Barrier(MAX_LANES, timeout=60)
    with Engine(EngineOptions(threads=500), device) as engine:
        source = Crowded(np.zeros(MAX_LANES * STAGING_BYTES, np.uint8))
        for _ in range(2):
            engine.run(lambda lane, _: lane.upload(source, 0, 8), range(MAX_LANES), width=500)
            engine.run(lambda lane, _: lane.upload(source, 0, source.size), [0])
        assert copy_through(engine, 100 * MIB, 9 * MIB)
    assert device.pinned_bytes == 3 * MAX_LANES * STAGING_BYTES <= 256 * MIB


@pytest.mark.parametrize("failing", ["read_into", "write"])
def test_a_copiers_error_reaches_its_lane_and_spoils_no_later_copy(failing):
    def fail(offset, data):
        if offset == 2 * STAGING_BYTES:
            raise OSError("bad sector")

    setattr(faulty := Memory(np.zeros(8 * STAGING_BYTES, np.uint8)), failing, fail)
    with Engine(EngineOptions(threads=2), LateDevice()) as engine:
        with pytest.raises(OSError, match="bad sector"):
            engine.run(
                lambda lane, _: lane.download(lane.upload(faulty, 0, faulty.size), faulty, 0), [0]
            )
        assert copy_through(engine, 30 * MIB, 9 * MIB)


def test_results_are_in_order_when_later_steps_end_first(engine):
    second_done = threading.Event()

    def step(lane, index):
        assert index or second_done.wait(60)
        second_done.set()
        return index

    assert engine.run(step, range(50)) == list(range(50))


def test_an_error_stops_the_run_and_the_engine_goes_on(engine):
    started = []

    def step(lane, index):
        started.append(index)
        raise KeyError(index)

    with pytest.raises(KeyError):
        engine.run(step, range(1000))
    assert len(started) <= engine.lanes
    assert engine.run(lambda lane, index: index, [7]) == [7]


def test_a_cancelled_run_starts_no_further_step(engine):
    started = []
    with pytest.raises(CancelledError):
        engine.run(lambda _, i: started.append(i), range(99), width=1, cancelled=lambda: started)
    assert started == [0]


def test_steps_too_large_to_share_the_memory_run_on_one_lane(engine):
    size = engine.device.memory_bytes
    steps = engine.run(
        lambda lane, _: threading.Event().wait(0.01) or lane, range(9), item_bytes=size
    )
    assert len(set(steps)) == 1
