"""A reporting process's side of its channel to the agent."""

import select
from collections.abc import Callable, Iterable

from gpugrid.workers.process.channel import Channel, Message

SLOW_INTERVAL_S = 1.0
RESTING_INTERVAL_S = 2.0


class SensorOrder(Message, frozen=True):
    """Tells a sensor to hurry, while something is lent, or to rest, while nothing may be."""

    fast: bool = False
    resting: bool = False
    notice: str = ""  # for a session helper to show


class Pace:
    """A sensor's timer, which follows the agent's `SensorOrder`."""

    def __init__(
        self,
        agent: Channel[SensorOrder],
        fast_s: float,
        notify: Callable[[str], None] | None = None,
    ) -> None:
        self.fast = self.resting = False
        self._agent, self._fast_s, self._notify = agent, fast_s, notify

    def wait(self, also: Iterable[int] = ()) -> bool:
        """Sleep until the next sample is due or one of `also` is readable. False: time to stop."""
        interval_s, agent = self._fast_s if self.fast else SLOW_INTERVAL_S, self._agent.fileno()
        if agent in select.select([agent, *also], [], [], interval_s)[0]:
            if (messages := self._agent.receive()) is None:
                return False
            for message in messages:
                self.fast, self.resting = message.fast, message.resting
                if message.notice and self._notify:
                    self._notify(message.notice)
        return True
