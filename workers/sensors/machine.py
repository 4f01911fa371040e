"""All the sensors of one machine, and the snapshots they add up to."""

import glob
import os
import threading
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from gpugrid import processes
from gpugrid.config import Settings
from gpugrid.workers.agent.event_loop import Loop
from gpugrid.workers.idle.readings import Failure, Gpu, GpuProgram, Presence, Snapshot
from gpugrid.workers.process.channel import Message
from gpugrid.workers.sensors.activity import Reporters
from gpugrid.workers.sensors.host import HostSensor
from gpugrid.workers.sensors.latest import Latest, Probe, poll
from gpugrid.workers.sensors.logind import Logind
from gpugrid.workers.sensors.terminals import Terminals

CPU = "cpu"
FIRST_READINGS_S = 10.0
_UNKNOWN_GPU = Gpu("gpu", 0)


class Machine:
    def __init__(
        self, loop: Loop, settings: Settings, ours: list[int], job_uid: int | None = None
    ) -> None:
        """The processes in `ours`, and their descendants, are the grid's own."""
        self.reporters = Reporters()
        self.no_gpu: str | None = None  # set if this machine has none, as opposed to a broken one
        self._loop, self._settings, self._stop = loop, settings, threading.Event()
        self._resting = False
        host = HostSensor(ours, settings.idle.block)
        self._host = poll("host", host.sample, self._stop, lambda: self._resting)
        self.logind = Logind(loop.wake, self._stop)
        self._terminals = Terminals(job_uid)
        self._gpus: Latest[list[Gpu]] = Latest("GPU", 3.0, "if `nvidia-smi` hangs too, reboot")
        self._known_gpus: list[Gpu] = []
        self._nvml = self._desktop = None
        self._desktop_answered = False
        if settings.device != "cpu":
            command = [*processes.python("sensors.nvml"), *map(str, ours)]
            self._nvml = Probe(loop, command, self._hear_nvml)
        in_desktop = bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
        if in_desktop and settings.idle.presence != "ignore":
            self._desktop = Probe(loop, processes.python("sensors.session"), self._hear_desktop)
            self._hear_desktop(None)
        self._has_console = in_desktop or _has_console()

    def tend(self, now: float, fast: bool, resting: bool = False) -> None:
        """While `resting`, only the sensors of presence keep their pace."""
        self._resting = resting
        if self._nvml:
            self._nvml.tend(now, fast, resting)
        if self._desktop:
            self._desktop.tend(now, fast)

    def await_first_readings(self, limit_s: float = FIRST_READINGS_S) -> None:
        """Gives up on a sensor that hangs, which then reads as a Failure."""
        deadline = time.monotonic() + limit_s
        self.tend(time.monotonic(), fast=False)
        while not self._has_answered() and time.monotonic() < deadline:
            self._loop.run(0.05)

    def _has_answered(self) -> bool:
        return (
            self._host.has_answered
            and self.logind.latest.has_answered
            and (not self._nvml or self._gpus.has_answered)
            and (not self._desktop or self._desktop_answered)
        )

    def snapshots(self, now: float, paused_until: float | None) -> dict[str, Snapshot]:
        """One for each device, by its id."""
        watched = self._settings.idle.presence != "ignore"
        presence = Presence(
            self.logind.latest.get(now),
            self.reporters.activities(now),
            self._terminals.last_used(now) if watched else None,
            self._has_console,
        )
        common = Snapshot(datetime.now(), self._host.get(now), presence, None, paused_until)
        if self._settings.device == "cpu" or (self.no_gpu and self._settings.device == "auto"):
            return {CPU: common}
        return {gpu.uuid: replace(common, gpu=gpu) for gpu in self._chosen_gpus(now)}

    def close(self) -> None:
        self._stop.set()
        for probe in filter(None, (self._nvml, self._desktop)):
            probe.close()

    def _chosen_gpus(self, now: float) -> list[Gpu]:
        gpus = self._gpus.get(now)
        if isinstance(gpus, Failure):
            gpus = [
                replace(gpu, problem=gpus.problem) for gpu in self._known_gpus or [_UNKNOWN_GPU]
            ]
        if not (wanted := self._settings.lend.gpus) or not self._known_gpus:
            return gpus
        problem = "no GPU here is in [lend] gpus; list indices or UUIDs from `nvidia-smi -L`"
        chosen = [gpu for gpu in gpus if gpu.uuid in wanted or str(gpu.index) in wanted]
        return chosen or [replace(_UNKNOWN_GPU, problem=problem)]

    def _hear_nvml(self, message: Message | None) -> None:
        if message and "gpus" in message:
            self._known_gpus = [
                Gpu(**{**gpu, "programs": tuple(GpuProgram(**each) for each in gpu["programs"])})
                for gpu in message["gpus"]
            ]
            self._gpus.put(self._known_gpus)
            return
        assert self._nvml
        self._nvml.close()
        crashed = "NVML crashed; see what `nvidia-smi` says"
        self._gpus.put(Failure(message["problem"] if message else crashed))
        if message and message["absent"] and not self._known_gpus:
            self.no_gpu, self._nvml = message["problem"], None

    def _hear_desktop(self, message: Message | None) -> None:
        self._desktop_answered |= message is not None and "idle_s" in message
        self.reporters.hear(self._desktop, os.getuid(), message or {"starting": True})


def _has_console() -> bool:
    # A container has no input devices of its own, but it still sees the host's screens.
    screens = Path("/sys/class/drm").glob("*/status")
    try:
        has_screen = any(screen.read_text().strip() == "connected" for screen in screens)
    except OSError:
        return True
    return has_screen or bool(glob.glob("/dev/input/event*"))
