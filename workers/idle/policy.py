"""Whether a device may be lent: a pure function of the readings and the time."""

import math
from collections.abc import Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from gpugrid.config.lending import Idle
from gpugrid.units import format_time
from gpugrid.workers.idle import conditions
from gpugrid.workers.idle.conditions import Condition
from gpugrid.workers.idle.presence import signs_of_life
from gpugrid.workers.idle.readings import Baseline, Readings, Sign


class Strain(Struct, frozen=True):
    """A timer that counts up while a condition is unmet, and down while it is met.

    It trips at the condition's `spike_s` and resets only at zero, so a load that hovers at its
    limit cannot make a device flap.
    """

    seconds: float = 0.0
    rising: bool = False
    tripped: bool = False

    def after(self, elapsed_s: float, condition: Condition) -> "Strain":
        moved = self.seconds + (elapsed_s if self.rising else -elapsed_s)
        seconds = min(max(moved, 0.0), condition.spike_s)
        tripped = seconds > 0 if self.tripped else seconds >= condition.spike_s
        return Strain(seconds, not condition.met, tripped)


class Verdict(Struct, frozen=True):
    """The policy's answer, which is also all that it remembers."""

    at: float = -math.inf
    idle_since: float | None = None  # None: not to be lent
    conditions: tuple[Condition, ...] = ()
    disturbed_at: float = -math.inf
    last_sign: Sign | None = None
    strains: Mapping[str, Strain] = field(default_factory=dict)

    @property
    def idle(self) -> bool:
        return self.idle_since is not None

    @property
    def objections(self) -> list[Condition]:
        return [condition for condition in self.conditions if not condition.met]

    @property
    def due_at(self) -> float:
        """When the verdict may change through time alone."""
        return max((condition.met_at for condition in self.objections), default=math.inf)

    def is_forbidden(self, until: float) -> bool:
        """Whether something other than the GPU forbids lending, and will not expire by `until`."""
        return any(
            x.name in conditions.OF_THE_MACHINE and x.met_at > until for x in self.objections
        )


def decide(last: Verdict, seen: Readings, now: float, idle: Idle, baseline: Baseline) -> Verdict:
    signs = signs_of_life(seen.presence, now)
    last_sign = max([*signs, last.last_sign] if last.last_sign else signs, default=None)
    found = [
        conditions.pause(seen.paused_until, seen.clock),
        conditions.presence(seen.presence, last_sign, now, idle),
        conditions.sleep(seen.presence),
        conditions.hours(seen.clock, idle),
        *conditions.host(seen.host, idle),
    ]
    if seen.gpu and seen.gpu.unread:
        if all(each.met for each in found):
            found.append(Condition("driver", False, "waking the GPU"))
    elif seen.gpu:
        hot = any(condition.name == "temperature" for condition in last.objections)
        found += conditions.gpu(seen.gpu, baseline, idle, lent=last.idle, hot=hot)

    strains = {
        each.name: last.strains.get(each.name, Strain()).after(now - last.at, each)
        for each in found
        if each.spike_s
    }
    found = [_steadied(each, strains.get(each.name), last.idle) for each in found]

    # Settling counts from the first quiet reading, and the very first reading starts it too.
    was_disturbed = not last.conditions or any(each.settles for each in last.objections)
    disturbed_at = now if was_disturbed else last.disturbed_at
    if not last.idle and all(each.met for each in found):
        if now < (settled_at := disturbed_at + idle.settle):
            said = f"settling: quiet for less than {format_time(idle.settle)}"
            found.append(Condition("settle", False, said, met_at=settled_at))
        elif left_s := [strain.seconds for strain in strains.values() if strain.tripped]:
            said = "settling: the load has only just dropped"
            found.append(Condition("settle", False, said, met_at=now + max(left_s)))

    idle_since = None
    if all(each.met for each in found):
        idle_since = now if last.idle_since is None else last.idle_since
    return Verdict(now, idle_since, tuple(found), disturbed_at, last_sign, strains)


def _steadied(condition: Condition, strain: Strain | None, lent: bool) -> Condition:
    """A spike keeps a device from being lent, but does not take it back."""
    if strain and lent:
        return replace(condition, met=not strain.tripped)
    return condition
