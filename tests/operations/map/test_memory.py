"""Where a call goes after it has run out of memory. The workers only claim their VRAM."""

import os

import pytest

from gpugrid import Grid
from gpugrid.units import GIB
from tests.scheduler_plugins.lab import Lab

VRAM_GIB = {"small": 4, "middle": 8, "large": 24}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        for name, gib in VRAM_GIB.items():
            lab.lend(name, vram_bytes=gib * GIB)
        yield lab


def allocate(gib):
    if gib > VRAM_GIB[name := os.environ["GPUGRID_WORKER"]]:
        raise MemoryError(f"{gib} GiB")
    return name


def test_it_moves_to_ever_larger_gpus_and_then_fails_clearly(lab):
    with Grid(lab.client(), rank="-vram") as grid:
        small, large, failed = grid.map(allocate, [1, 20, 99], errors="return")
        assert (small, large) == ("small", "large")
        assert "input 2: it ran out of memory alone on large, and no larger GPU" in str(failed)
        assert isinstance(failed, MemoryError)
        assert grid.summary["chunks"] == 3


def test_it_keeps_to_the_jobs_requirement(lab):
    with Grid(lab.client(), require="name == 'small' or name == 'middle'", wait=0.5) as grid:
        middle, failed = grid.map(allocate, [6, 20], errors="return")
    assert middle == "middle"
    assert "out of memory alone on middle" in str(failed)
