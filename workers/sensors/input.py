"""The input service: notices that a key, button or pointer moved, and nothing about which."""

import contextlib
import os
import struct
import time
from pathlib import Path

from gpugrid.workers.control.messages import InputReport
from gpugrid.workers.process.channel import Channel
from gpugrid.workers.sensors.pace import SLOW_INTERVAL_S, Pace, SetPace

DEVICES = Path("/dev/input")
PROPERTIES = Path("/sys/class/input")

# struct input_event, with all but its type skipped: key codes and positions are never unpacked.
_EVENT = struct.Struct(f"{struct.calcsize('ll')}xH6x")
_BY_HAND = {1, 2, 3}  # EV_KEY, EV_REL, EV_ABS; not lids, jacks or LEDs
_ACCELEROMETER = 1 << 6


class InputDevices:
    """The open event devices, which follow what is plugged in."""

    def __init__(self, devices: Path = DEVICES, properties: Path = PROPERTIES) -> None:
        self.open: dict[str, int] = {}
        self._devices, self._properties = devices, properties
        self._complete = True
        self._last_at = time.monotonic()  # what came before is unknown

    def idle_s(self) -> float | None:
        """Seconds since a call last found input; None if some device cannot be watched."""
        self._open_new()
        for name, descriptor in list(self.open.items()):
            try:
                while data := os.read(descriptor, 1024 * _EVENT.size):
                    if any(kind in _BY_HAND for (kind,) in _EVENT.iter_unpack(data)):
                        self._last_at = time.monotonic()
            except BlockingIOError:
                continue
            except OSError:
                pass
            os.close(self.open.pop(name))  # unplugged
        return time.monotonic() - self._last_at if self._complete else None

    def _open_new(self) -> None:
        self._complete = True
        for path in self._devices.glob("event*"):
            if path.name in self.open or self._moves_by_itself(path.name):
                continue
            try:
                self.open[path.name] = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                self._last_at = time.monotonic()  # someone plugged it in
            except PermissionError:
                self._complete = False
            except OSError:
                continue

    def _moves_by_itself(self, name: str) -> bool:
        with contextlib.suppress(OSError, ValueError):
            flags = (self._properties / name / "device" / "properties").read_text()
            return bool(int(flags, 16) & _ACCELEROMETER)
        return False


def report(devices: InputDevices, agent: Channel[SetPace]) -> None:
    """Tell `agent` about input until it goes away."""
    pace = Pace(agent, SLOW_INTERVAL_S)
    while True:
        idle_s = devices.idle_s()
        agent.send(InputReport("input", idle_s))
        # Only the first event after a quiet second is sent at once, which hides typing's rhythm.
        quiet = idle_s is not None and idle_s >= SLOW_INTERVAL_S
        if not pace.wait(devices.open.values() if quiet else ()):
            return
