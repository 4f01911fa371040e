"""Small pinned chunks, queued from one thread."""

from concurrent.futures import CancelledError
from itertools import count

import numpy as np
import pytest

from gpugrid import Grid
from gpugrid.data.buffers import Memory
from gpugrid.pipeline.cuda import CudaDevice
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.pipeline.queued import QueuedLane
from tests.pipeline.test_staging import LateDevice, random_bytes


def test_results_are_taken_in_order_and_only_once_their_copies_have_happened():
    sent, received = random_bytes(1000), np.zeros(1000, np.uint8)

    def step(lane, start):
        array = lane.kept("array", lambda: np.empty(10, np.uint8))
        lane.upload_into(array, Memory(sent), start)
        lane.download(array, Memory(received), start)
        return lane.then(lambda: received[start : start + 10].tobytes())

    with Engine(EngineOptions(), device := LateDevice()) as engine:
        assert b"".join(engine.run(step, range(0, 1000, 10), queued=True)) == sent.tobytes()
        asked = count()
        with pytest.raises(CancelledError):
            engine.run(step, range(0, 1000, 10), cancelled=lambda: next(asked) > 5, queued=True)
        assert not any(stream.queue for stream in device.streams.values())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"size": 32},
        {"size": 1024},
        {"size": 100, "hop": 37, "window": "hann", "output": "power", "tail": "pad"},
    ],
)
def test_replayed_kernels_give_the_bits_of_ordinary_lanes(options, monkeypatch):
    replays, recorded = count(), QueuedLane.recorded
    monkeypatch.setattr(QueuedLane, "recorded", lambda *a: (next(replays), recorded(*a))[1])
    samples = np.random.default_rng(0).standard_normal(2**23 + 6, np.float32).view(np.complex64)
    samples[[5, 2**21]] = np.nan
    with Grid("local", device="gpu") as grid:
        expected = grid.fft(samples, chunk="64KiB", **options)
        bad_frames, device = grid.summary["nan_frames"], CudaDevice()
        assert next(replays) == 0
        pinned = device.pinned(samples.nbytes).view(samples.dtype)
        out = device.pinned(expected.nbytes).view(expected.dtype).reshape(expected.shape)
        pinned[:], out[:] = samples, 0
        grid.fft(pinned, chunk="64KiB", out=out, **options)
        assert np.array_equal(out, expected, equal_nan=True)
        assert grid.summary["nan_frames"] == bad_frames > 0 and next(replays) > 256
