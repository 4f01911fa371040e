import itertools
from types import SimpleNamespace

import msgspec
import pytest

from gpugrid.errors import JobError
from gpugrid.operations.calibrate import measure
from gpugrid.operations.correlate.operation import FindPeaks
from gpugrid.pipeline.cpu import CpuDevice, CpuStream
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.protocol.messages import Scores
from gpugrid.scheduler_plugins.placement.matching import score


def test_each_score_is_the_work_done_over_the_best_time(engine, monkeypatch):
    # Of each four timings, the third is the best: a millisecond.
    ticks = itertools.accumulate(itertools.cycle([0, 0.009, 0, 0.002, 0, 0.001, 0, 0.003]))
    clock = SimpleNamespace(perf_counter=lambda: next(ticks))
    monkeypatch.setattr("gpugrid.operations.calibrate.time", clock)
    copied, moved, transformed, order = (
        (16, 16, 8, 384) if engine.device.is_host else (128, 256, 128, 2048)
    )
    gbps, gflops = 2**20 / 1e6, 2 * order**3 / 1e6
    expected = [*[copied * gbps] * 3, 2 * moved * gbps, transformed * gbps, gflops, gflops]
    *rates, correlate_gsps = msgspec.to_builtins(measure(engine)).values()
    assert rates == pytest.approx(expected)
    scores = 32 * engine.lanes * 98304 if engine.device.is_host else 512 * 3 * 2**20
    assert correlate_gsps == pytest.approx(scores / 1e6)


class FlippingStream(CpuStream):
    def download(self, host, array):
        host[:] = array
        host[12345] ^= 1


def test_a_device_that_flips_a_bit_is_refused():
    device = CpuDevice()
    device.stream = FlippingStream
    with Engine(EngineOptions(), device) as engine, pytest.raises(JobError, match="wrong answers"):
        measure(engine)


def test_correlations_are_ranked_by_their_own_rate_or_an_older_calibrations_arithmetic():
    stored = b'{"upload_gbps": 9, "download_gbps": 9, "duplex_gbps": 9, "memory_gbps": 9,'
    stored += b' "fft_gbps": 9, "single_gflops": 9000, "double_gflops": 9}'
    older = msgspec.json.decode(stored, type=Scores)
    slower, faster = Scores(*[1e6] * 7, correlate_gsps=1), Scores(*[1] * 7, correlate_gsps=200)
    ranked = sorted([faster, older, slower], key=lambda each: score(each, FindPeaks.rates))
    assert ranked == [slower, older, faster]
