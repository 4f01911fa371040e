"""The CUDA kernels' logic, where there is no GPU to run the other tests on."""

import shutil

import numpy as np
import pytest

from gpugrid import Grid
from gpugrid.operations.correlate import launching
from tests.operations.correlate import emulated
from tests.operations.correlate.reference import noise
from tests.operations.correlate.test_values import check_all_outputs, hard_inputs


@pytest.fixture
def emulating(monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("no C++ compiler")
    emulated.install(monkeypatch)
    with Grid(device="cpu") as grid:
        yield grid
    launching.launcher.cache_clear()


def test_real_pearson_scores_with_gaps_and_quiet_windows(emulating):
    x = hard_inputs()["ringing down"][:4000].astype("f4")
    x[900] = np.nan
    check_all_outputs(emulating, x, noise(np.random.default_rng(0), (5, 50), "f4"), "pearson", 0.2)


def test_complex_scores_in_the_largest_fused_block(emulating):
    rng = np.random.default_rng(1)
    check_all_outputs(emulating, noise(rng, 30000, "c8"), noise(rng, (4, 4096), "c8"), "none", 0.8)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 500, 4096, 8193])
def test_the_fused_kernel_fits_the_shared_memory_of_every_card(length):
    from gpugrid.operations.correlate.spec import Blocking, Scoring

    launch = launching.Launcher(None, Blocking.for_length(length), Scoring("pearson"))
    assert 0 < launch.kernel("screen").shared_bytes <= 48 * 1024
