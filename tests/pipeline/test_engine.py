import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from gpugrid.data.buffers import Memory
from gpugrid.pipeline.engine import STAGING_BYTES
from gpugrid.units import MIB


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
    started, one_lane = [], {"item_bytes": engine.device.memory_bytes}
    with pytest.raises(CancelledError):
        engine.run(lambda _, i: started.append(i), range(99), **one_lane, cancelled=lambda: started)
    assert started == [0]


def test_steps_too_large_to_share_the_memory_run_on_one_lane(engine):
    size = engine.device.memory_bytes
    steps = engine.run(
        lambda lane, _: threading.Event().wait(0.01) or lane, range(9), item_bytes=size
    )
    assert len(set(steps)) == 1
