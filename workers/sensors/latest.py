"""Runs sensors in threads and processes. One that fails, hangs or goes stale yields a NoReading."""

import subprocess
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from gpugrid.workers.agent.event_loop import EventLoop, Handler
from gpugrid.workers.idle.readings import NoReading
from gpugrid.workers.process.channel import Channel, Message
from gpugrid.workers.sensors.pace import RESTING_INTERVAL_S, SLOW_INTERVAL_S, SensorOrder

T = TypeVar("T")

_RESTART_AFTER_S = 3.0
_LONGEST_RESTART_S = 60.0
_HUNG_AFTER_S = 30.0


class LatestReading(Generic[T]):
    """A sensor's last reading. One thread may put while another gets."""

    def __init__(self, what: str, max_age_s: float, fix: str = "restart the agent") -> None:
        self._silent = NoReading(f"the {what} sensor does not answer; {fix}")
        self._max_age_s = max_age_s
        self._entry: tuple[float, T | NoReading] | None = None

    @property
    def has_answered(self) -> bool:
        return self._entry is not None

    def put(self, reading: T | NoReading) -> None:
        self._entry = time.monotonic(), reading

    def get(self, now: float) -> T | NoReading:
        entry = self._entry
        if entry and (now - entry[0] <= self._max_age_s or isinstance(entry[1], NoReading)):
            return entry[1]
        return self._silent


def poll(
    what: str, sample: Callable[[], T], stop: threading.Event, resting: Callable[[], bool] = bool
) -> LatestReading[T]:
    """Call `sample` again and again, in a thread of its own."""
    latest: LatestReading[T] = LatestReading(what, max_age_s=5.0)

    def run() -> None:
        # The first wait is short, yet long enough to measure a rate over.
        wait_s = 0.3
        while not stop.wait(wait_s):
            wait_s = RESTING_INTERVAL_S if resting() else SLOW_INTERVAL_S
            try:
                latest.put(sample())
            except Exception as error:
                latest.put(NoReading(f"the {what} sensor failed: {error}"))

    threading.Thread(target=run, name=what, daemon=True).start()
    return latest


class SensorProcess:
    """A sensor in a child process, for libraries that can hang or crash their caller."""

    def __init__(self, loop: EventLoop, command: list[str], kind: Any, handle: Handler) -> None:
        self._loop, self._command, self._kind, self._handle = loop, command, kind, handle
        self._running: tuple[subprocess.Popen[bytes], Channel[Any]] | None = None
        self._killed: subprocess.Popen[bytes] | None = None  # until it has ended
        self._heard_at = 0.0
        self._pace = False, False
        self._started_at, self._delay_s = 0.0, 0.0

    def tend(self, now: float, fast: bool, resting: bool = False) -> None:
        """Keep it running, and tell it its pace. One that rests is silent."""
        if self._running and self._pace[1]:
            self._heard_at = now
        if self._running and now - self._heard_at > _HUNG_AFTER_S:
            self.close()
        # One that is stuck in the driver outlives its kill, and so would each one after it.
        if self._killed and self._killed.poll() is None:
            return
        self._killed = None
        if not self._running and not resting and now - self._heard_at >= self._delay_s:
            # A sensor that keeps failing must not cost the owner a Python start every few seconds.
            lasted = self._heard_at - self._started_at > _LONGEST_RESTART_S
            doubled = min(2 * self._delay_s, _LONGEST_RESTART_S)
            self._delay_s = _RESTART_AFTER_S if lasted else doubled or _RESTART_AFTER_S
            self._running = self._loop.spawn(
                self._command, self._kind, self._hear, stdout=subprocess.DEVNULL
            )
            self._started_at, self._heard_at, self._pace = now, now, (False, False)
        if self._running and (fast, resting) != self._pace:
            self.send(SensorOrder(fast, resting))
            self._pace = fast, resting

    def send(self, order: SensorOrder) -> bool:
        return bool(self._running and self._running[1].send(order))

    def close(self) -> None:
        if self._running:
            self._killed = self._running[0]
            self._killed.kill()
            self._loop.drop(self._running[1])
            self._running = None

    def _hear(self, message: Message | None) -> None:
        self._heard_at = time.monotonic()
        if message is None:
            self.close()
        self._handle(message)
