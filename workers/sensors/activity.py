"""The agent's record of what the input service and the session helpers have said."""

import math
import time

from msgspec.structs import replace

from gpugrid.workers.control.messages import InputReport
from gpugrid.workers.idle.readings import Activity
from gpugrid.workers.sensors.pace import SLOW_INTERVAL_S

_MAX_AGE_S = 5.0


class HelperReports:
    """The latest report of each connected helper."""

    def __init__(self) -> None:
        self._heard: dict[object, tuple[float, Activity]] = {}

    def record(self, reporter: object, uid: int, report: InputReport) -> None:
        now = time.monotonic()
        last_at = None if report.idle_s is None else now - report.idle_s
        activity = Activity(
            report.source,
            uid,
            last_at,
            report.inhibited,
            who=report.who,
            unreadable=report.unreadable,
        )
        self._heard[reporter] = -math.inf if report.starting else now, activity

    def forget(self, reporter: object) -> None:
        self._heard.pop(reporter, None)

    def activities(self, now: float) -> tuple[Activity, ...]:
        return tuple(_aged(activity, heard_at, now) for heard_at, activity in self._heard.values())


def _aged(activity: Activity, heard_at: float, now: float) -> Activity:
    if now - heard_at > _MAX_AGE_S:
        return replace(activity, stale=True)
    # Someone who was there at the last report is there until the next says otherwise.
    if activity.last_at is not None and heard_at - activity.last_at < SLOW_INTERVAL_S:
        return replace(activity, last_at=now)
    return activity
