from dataclasses import astuple

import pytest

from gpugrid.errors import JobError
from gpugrid.operations.calibrate import measure
from gpugrid.pipeline.cpu import CpuDevice, CpuStream
from gpugrid.pipeline.engine import Engine, EngineOptions


def test_a_sound_device_gets_every_score(engine):
    assert all(0 < score < 1e7 for score in astuple(measure(engine)))


class FlippingStream(CpuStream):
    def download(self, host, array):
        host[:] = array
        host[12345] ^= 1


def test_a_device_that_flips_a_bit_is_refused():
    device = CpuDevice()
    device.stream = FlippingStream
    with Engine(EngineOptions(), device) as engine, pytest.raises(JobError, match="wrong answers"):
        measure(engine)
