"""Times an eviction as the owner meets it."""

import time
from collections.abc import Callable
from functools import partial

import psutil

from gpugrid.bench.local_pool import wait_for
from gpugrid.units import MIB
from gpugrid.workers.sensors.nvml import Card

_SLACK_BYTES = 256 * MIB


class Stopwatch:
    """Make it while no job uses the card. Without a card, it waits for the worker's end."""

    def __init__(self, card: Card | None) -> None:
        self._card = card
        self.unused = card.read(time.monotonic(), []) if card else None

    def seconds_to_free(self, pid: int, act: Callable[[], object]) -> float:
        """From the start of `act` until the VRAM of the worker `pid` and its children is back."""
        began_at = time.monotonic()
        act()
        wait_for(partial(self._is_free, pid), "the eviction", timeout_s=20, every_s=0.002)
        return time.monotonic() - began_at

    def _is_free(self, pid: int) -> bool:
        if not self._card or not self.unused:
            return not psutil.pid_exists(pid)
        gpu = self._card.read(time.monotonic(), [])
        if gpu.problem or gpu.our_bytes != 0:
            return False
        # The process leaves NVML's list before its memory is back.
        others = sum(each.vram_bytes or 0 for each in gpu.programs)
        return (gpu.used_bytes or 0) - others <= (self.unused.used_bytes or 0) + _SLACK_BYTES
