"""The agent's record of what the input service and the session helpers have said."""

import math
import time
from dataclasses import replace

from gpugrid.workers.idle.readings import Activity
from gpugrid.workers.process.channel import Message
from gpugrid.workers.sensors.pace import SLOW_INTERVAL_S

_MAX_AGE_S = 5.0


class Reporters:
    def __init__(self) -> None:
        self._heard: dict[object, tuple[float, Activity]] = {}

    def hear(self, reporter: object, uid: int, message: Message) -> None:
        now, idle_s = time.monotonic(), message.get("idle_s")
        known = isinstance(idle_s, int | float) and 0 <= idle_s < 1e9
        activity = Activity(
            source="input" if message.get("source") == "input" else "session",
            uid=uid,
            last_at=now - message["idle_s"] if known else None,
            inhibited=bool(message.get("inhibited")),
        )
        self._heard[reporter] = -math.inf if message.get("starting") else now, activity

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
