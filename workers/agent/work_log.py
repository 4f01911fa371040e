"""What a machine has done for the grid lately: a reason to stay awake, and news for its owner."""

import math

from gpugrid.config import Settings
from gpugrid.units import format_time
from gpugrid.workers.idle.policy import Verdict
from gpugrid.workers.worker.messages import Workload

# Longer than the pause between two tasks, and between two reports of a worker.
_WORKING_S = 5.0
# Longer than it takes to choose "Suspend", and shorter than any desktop's idle timer.
_PERSON_S = 30.0


class WorkLog:
    """The work of all devices since the owner was last told."""

    def __init__(self) -> None:
        self._last_at, self._busy_s, self._tasks = -math.inf, 0.0, 0

    def add(self, workload: Workload, now: float) -> None:
        self._last_at = now
        self._busy_s += workload.busy_s
        self._tasks += workload.tasks

    def is_working(self, now: float) -> bool:
        return now - self._last_at < _WORKING_S

    def notice(self, device: str) -> str | None:
        """None if nothing was done."""
        if not self._tasks and not self._busy_s:
            return None
        span = format_time(max(round(self._busy_s), 1))
        tasks = f", and finished {self._tasks:,} task{'s' * (self._tasks != 1)}" * bool(self._tasks)
        return f"Your {device} worked {span} for the grid{tasks}. It is all yours again."

    def clear(self) -> None:
        self._busy_s, self._tasks = 0.0, 0


def is_person_there(verdict: Verdict, within_s: float = _PERSON_S) -> bool:
    return bool(verdict.last_sign and verdict.at - verdict.last_sign.at <= within_s)


def should_stay_awake(settings: Settings, verdict: Verdict, working: bool) -> bool:
    """Never on battery, nor while a person is there, who may ask for sleep."""
    if any(each.name in ("power", "host", "sleep", "pause") for each in verdict.objections):
        return False
    if is_person_there(verdict, min(_PERSON_S, settings.idle.after)):
        return False
    return {"always": True, "working": working, "never": False}[settings.lend.stay_awake]
