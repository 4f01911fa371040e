"""CPU load, memory, power, and the programs that the owner listed."""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Iterable

import psutil

from gpugrid.platform import power, processes
from gpugrid.workers.idle.programs import is_listed
from gpugrid.workers.idle.readings import Host

_POWER_INTERVAL_S = 3.0


class HostSensor:
    """Measures the machine, leaving out the load of the processes in `ours` and their children."""

    def __init__(self, ours: list[int], block: tuple[str, ...], but: Iterable[int] = ()) -> None:
        self._family, self._block = processes.Family(ours, but), block
        self._is_blocking = functools.lru_cache(4096)(lambda name: is_listed(name, block))
        self._cpu = self._cpu_seconds()
        self._power = -math.inf, False

    def sample(self) -> Host:
        if sys.platform != "win32":
            time.tzset()  # or the opening hours would keep the time zone that the agent started in
        now = time.monotonic()
        before, self._cpu = self._cpu, self._cpu_seconds()
        total, foreign = (new - old for new, old in zip(self._cpu, before, strict=True))
        percent = min(max(100 * foreign / total, 0.0), 100.0) if total > 0 else None
        if now - self._power[0] > _POWER_INTERVAL_S:  # asking a battery is slow
            on_battery = self._power[1]
            with contextlib.suppress(TimeoutError):  # then the last answer stands
                on_battery = power.on_battery()
            self._power = time.monotonic(), on_battery
        blockers = self._blockers() if self._block else ()
        return Host(percent, psutil.virtual_memory().available, self._power[1], blockers)

    def _cpu_seconds(self) -> tuple[float, float]:
        """Since boot: all the time there was, and what others used of it."""
        ours, times = self._family.cpu_s(), psutil.cpu_times()
        # Interrupts are left out: most of them serve the job's own network traffic.
        if sys.platform == "win32":
            rest = times.interrupt + times.dpc + times.idle
            busy = times.user + times.system - times.interrupt - times.dpc
        else:
            busy = times.user + times.nice + times.system
            rest = times.idle + times.iowait + times.irq + times.softirq + times.steal
        return busy + rest, busy - ours

    def _blockers(self) -> tuple[str, ...]:
        # Every name is read each time: a shell or a launcher may exec a program at any age.
        names = {pid: processes.name_of(pid) for pid in processes.pids()}
        return tuple(
            f"{name}, pid {pid}"
            for pid, name in names.items()
            if self._is_blocking(name) and pid not in self._family and _is_running(pid)
        )


def _is_running(pid: int) -> bool:
    """A process that has ended keeps its name until its parent waits for it."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False
