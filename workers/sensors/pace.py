"""A reporting process's side of its channel to the agent."""

import select
from collections.abc import Iterable

from gpugrid.workers.process.channel import Channel, Message

SLOW_INTERVAL_S = 1.0
RESTING_INTERVAL_S = 2.0


class SetPace(Message, frozen=True):
    """Tells a sensor to hurry, while something is lent, or to rest, while the owner is there."""

    fast: bool = False
    resting: bool = False


class Pace:
    """A sensor's timer, which follows the agent's `SetPace`."""

    def __init__(self, agent: Channel[SetPace], fast_s: float) -> None:
        self.fast = False
        self._agent, self._fast_s, self._slow_s = agent, fast_s, SLOW_INTERVAL_S

    def wait(self, also: Iterable[int] = ()) -> bool:
        """Sleep until the next sample is due or one of `also` is readable. False: time to stop."""
        interval_s, agent = self._fast_s if self.fast else self._slow_s, self._agent.fileno()
        if agent in select.select([agent, *also], [], [], interval_s)[0]:
            if (messages := self._agent.receive()) is None:
                return False
            for message in messages:
                self.fast = message.fast
                self._slow_s = RESTING_INTERVAL_S if message.resting else SLOW_INTERVAL_S
        return True
