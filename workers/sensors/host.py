"""CPU load, memory, power, and the programs that the owner listed."""

import math
import time

import psutil

from gpugrid import processes
from gpugrid.power import on_battery
from gpugrid.workers.idle.programs import is_listed
from gpugrid.workers.idle.readings import Host

_POWER_INTERVAL_S = 3.0
# A new process still bears its parent's name, and launchers take a while to exec.
_RENAMES_FOR_S = 10.0


class HostSensor:
    """Measures the machine, leaving out the load of the processes in `ours` and their children."""

    def __init__(self, ours: list[int], block: tuple[str, ...]) -> None:
        self._family, self._block = processes.Family(ours), block
        self._names: dict[int, tuple[float, str | None]] = {}
        self._cpu = self._cpu_seconds()
        self._power = -math.inf, False

    def sample(self) -> Host:
        now = time.monotonic()
        before, self._cpu = self._cpu, self._cpu_seconds()
        total, foreign = (new - old for new, old in zip(self._cpu, before, strict=True))
        percent = min(max(100 * foreign / total, 0.0), 100.0) if total > 0 else None
        if now - self._power[0] > _POWER_INTERVAL_S:  # asking a battery is slow
            self._power = now, on_battery()
        blockers = self._blockers(now) if self._block else ()
        return Host(percent, psutil.virtual_memory().available, self._power[1], blockers)

    def _cpu_seconds(self) -> tuple[float, float]:
        """Since boot: all the time there was, and what others used of it."""
        stats = map(processes.stat, self._family.members())
        ours = sum(stat.cpu_s for stat in stats if stat)
        times = psutil.cpu_times()
        # Interrupts are left out: most of them serve the job's own network traffic.
        busy = times.user + times.nice + times.system
        rest = times.idle + times.iowait + times.irq + times.softirq + times.steal
        return busy + rest, busy - ours

    def _blockers(self, now: float) -> tuple[str, ...]:
        names = {}
        for pid in processes.pids():
            first_seen, name = self._names.get(pid, (now, None))
            if now - first_seen < _RENAMES_FOR_S:
                name = processes.name_of(pid)
                name = name if is_listed(name, self._block) and pid not in self._family else None
            names[pid] = first_seen, name
        self._names = names
        return tuple(f"{name}, pid {pid}" for pid, (_, name) in names.items() if name)
