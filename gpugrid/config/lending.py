"""The owner's settings: when this machine is lent, and how much of it."""

from dataclasses import dataclass

from gpugrid.config.schema import one_of, setting
from gpugrid.units import parse_time


@dataclass(frozen=True)
class Idle:
    after: float = setting(300.0, parse_time)
    presence: str = setting("auto", one_of("auto", "headless", "ignore"))
    settle: float = setting(10.0, parse_time)


@dataclass(frozen=True)
class Lend:
    pass
