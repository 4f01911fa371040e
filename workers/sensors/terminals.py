"""Typing on a console, in a terminal window or over ssh, seen in the ttys' access times."""

import contextlib
import glob
import os
import time

from gpugrid.workers.idle.readings import NoReading

# The kernel moves a tty's access time only when the clock enters a new step of this length.
STEP_S = 8


class Terminals:
    """Watches every terminal but those of the jobs' user."""

    def __init__(self, job_uid: int | None, dev: str = "/dev") -> None:
        self._job_uid, self._pts = job_uid, f"{dev}/pts"
        self._consoles = glob.glob(f"{dev}/tty[1-9]") + glob.glob(f"{dev}/tty1[0-2]")
        self.last_name = ""  # of the terminal that `last_used` spoke of
        self._seen: dict[str, tuple[int, float]] = {}

    def last_used(self, now: float) -> float | NoReading | None:
        """The latest moment at which someone may have typed."""
        try:
            ptys = [f"{self._pts}/{name}" for name in os.listdir(self._pts) if name.isdigit()]
        except FileNotFoundError:
            ptys = []
        except OSError as error:
            return NoReading(f"cannot watch terminals: {self._pts}: {error.strerror}")
        seen = {}
        for path in self._consoles + ptys:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(path)
                if status.st_uid != self._job_uid:
                    seen[path] = self._dated(path, int(status.st_atime), now)
        self._seen = seen
        self.last_name = max(seen, key=lambda path: seen[path][1], default="")
        return min(seen[self.last_name][1], now) if seen else None

    def _dated(self, path: str, stamp: int, now: float) -> tuple[int, float]:
        # Each stamp is converted once, so that setting the clock changes nothing.
        if (known := self._seen.get(path)) and known[0] == stamp:
            return known
        step_ends_in_s = stamp - stamp % STEP_S + STEP_S - time.time()
        return stamp, now + min(step_ends_in_s, STEP_S)
