"""Readings of a quiet machine, for tests to disturb."""

from datetime import datetime

from msgspec.structs import replace

from gpugrid.config.lending import Idle
from gpugrid.units import GIB
from gpugrid.workers.idle.policy import Verdict, decide
from gpugrid.workers.idle.readings import Baseline, Gpu, Host, Presence, Readings

MONDAY_NOON = datetime(2024, 1, 1, 12)
CARD = Gpu("GPU-0", 0, total_bytes=8 * GIB, used_bytes=0, load_percent=0, celsius=40)


def quiet(cpu=0.0, **changes):
    return replace(Readings(MONDAY_NOON, Host(cpu, 8 * GIB), Presence(), CARD), **changes)


def card(**changes):
    return quiet(gpu=replace(CARD, **changes))


def objections(seen, baseline=Baseline(), now=1000.0, **idle):  # noqa: B008
    """What one look at `seen` holds against lending."""
    verdict = decide(Verdict(), seen, now, Idle(settle=0.0, **idle), baseline)
    assert verdict.idle == (not verdict.objections)
    return "; ".join(each.describe() for each in verdict.objections)
