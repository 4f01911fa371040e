"""Whether this machine runs on a battery, and keeping it from suspending by itself."""

import contextlib
import logging
import threading
import time
from pathlib import Path
from typing import Any

from jeepney import DBusErrorResponse
from jeepney.io.blocking import open_dbus_connection

from gpugrid.platform.linux.bus import ABSENT, ERRORS, LOGIND, call, read_property, service

log = logging.getLogger(__name__)

POWER_SUPPLIES = Path("/sys/class/power_supply")
_UPOWER = service("org.freedesktop.UPower")
_RETRY_S = 10.0


def on_battery(supplies: Path = POWER_SUPPLIES) -> bool:
    """By the kernel's list or by UPower, which alone knows of a UPS on USB.

    Raises TimeoutError if UPower or the bus is too slow to say.
    """
    discharging = plugged_in = False
    for supply in supplies.glob("*"):
        # A wireless mouse's battery has the scope "Device". Asking its status would wake it.
        if _attribute(supply, "scope") == "Device":
            continue
        if _attribute(supply, "type") in ("Battery", "UPS"):
            discharging |= _attribute(supply, "status") == "Discharging"
        else:
            plugged_in |= _attribute(supply, "online") == "1"
    return (discharging and not plugged_in) or _upower_on_battery()


def _attribute(supply: Path, name: str) -> str | None:
    try:
        return (supply / name).read_text().strip()
    except OSError:
        return None


def _upower_on_battery() -> bool:
    try:
        with open_dbus_connection("SYSTEM") as bus:
            return read_property(bus, _UPOWER, "OnBattery") is True
    except TimeoutError:
        raise
    except ERRORS:
        return False


def seconds_asleep() -> float:
    """Since the machine started."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()


class SleepLock:
    """logind's lock against sleep, which leaves the screen free to blank and lock.

    logind cannot tell a desktop's idle timer from a person's request, and refuses both. So the
    holder lets go when a person is there.
    """

    def __init__(self, why: str) -> None:
        self.problem: str | None = None  # why logind refused it last time
        self._why, self._changed = why, threading.Condition()
        self.wanted = False
        self._lock: Any = None
        threading.Thread(target=self._run, name="sleep lock", daemon=True).start()

    def hold(self, wanted: bool) -> None:
        """Never blocks: the lock is taken in a thread, and dropped at once."""
        with self._changed:
            if self._lock and not wanted:
                self._lock.close()
                self._lock = None
            if wanted != self.wanted:
                self.wanted = wanted
                self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.wanted and not self._lock)
            if not (lock := self._take()):
                time.sleep(_RETRY_S)
            with self._changed:
                self._lock = lock
                self.hold(self.wanted)

    def _take(self) -> Any:
        try:
            with open_dbus_connection("SYSTEM", enable_fds=True) as bus:
                lock = call(bus, LOGIND, "Inhibit", "ssss", "sleep", "gpugrid", self._why, "block")
        except ERRORS as error:
            refused = isinstance(error, DBusErrorResponse) and error.name not in ABSENT
            if refused and not self.problem:
                self.problem = (
                    "logind does not let gpugrid keep this machine awake; install polkit, and run"
                    " `sudo gpugrid install`"
                )
                log.warning("%s", self.problem)
            return None
        self.problem = None
        return lock


def stay_awake_on_mains(why: str) -> None:
    """For as long as this process lives."""

    def run() -> None:
        lock = SleepLock(why)
        while True:
            with contextlib.suppress(TimeoutError):
                lock.hold(not on_battery())
            time.sleep(_RETRY_S)

    threading.Thread(target=run, name="stay awake", daemon=True).start()
