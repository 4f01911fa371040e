"""Opening hours, such as ``["Mon-Fri 19:00-07:00", "Sat,Sun"]``."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from gpugrid.config.schema import text
from gpugrid.errors import InputError

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_MINUTES = 24 * 60
_WEEK_MINUTES = 7 * _DAY_MINUTES
_TIME = r"(\d\d?)(?::([0-5]\d))?"
_SPAN = re.compile(rf"([a-z, -]*)(?:{_TIME} *- *{_TIME})?")


@dataclass(frozen=True)
class OpeningHours:
    """One weekly period. It starts on each of `days`, and may run into the next day."""

    text: str
    days: frozenset[int]
    start_minute: int
    minutes: int

    def covers(self, moment: datetime) -> bool:
        return self.minutes_left(_minute_of_week(moment)) > 0

    def minutes_left(self, minute_of_week: int) -> int:
        """0 if it is closed then."""
        starts = (day * _DAY_MINUTES + self.start_minute for day in self.days)
        open_for = min((minute_of_week - start) % _WEEK_MINUTES for start in starts)
        return max(self.minutes - open_for, 0)


def closes_in_s(hours: Sequence[OpeningHours], moment: datetime) -> float | None:
    """The time until none of `hours` is open, by the wall clock. None if that never comes."""
    minute = start = _minute_of_week(moment)
    while hours and minute - start < _WEEK_MINUTES:
        if not (left := max(span.minutes_left(minute) for span in hours)):
            return max(60 * (minute - start) - moment.second, 0)
        minute += left
    return None


def _minute_of_week(moment: datetime) -> int:
    return moment.weekday() * _DAY_MINUTES + moment.hour * 60 + moment.minute


def parse_hours(value: object) -> tuple[OpeningHours, ...]:
    items = value if isinstance(value, list) else text(value).split(";")
    return tuple(_span(text(item).strip()) for item in items if item != "")


def _span(written: str) -> OpeningHours:
    wrong = InputError(f'{written!r} is not a time of the week; write "Mon-Fri 19:00-07:00"')
    match = _SPAN.fullmatch(written.lower().replace("–", "-"))
    if not match or not written:
        raise wrong
    start = int(match[2] or 0) * 60 + int(match[3] or 0)
    end = int(match[4] or 0) * 60 + int(match[5] or 0)
    if start >= _DAY_MINUTES or end > _DAY_MINUTES:
        raise wrong
    days: set[int] = set()
    for part in (match[1].replace(" ", "") or "mon-sun").split(","):
        ends = [_day(name) for name in part.split("-")]
        if len(ends) > 2 or -1 in ends:
            raise wrong
        days.update((ends[0] + step) % 7 for step in range((ends[-1] - ends[0]) % 7 + 1))
    return OpeningHours(
        written, frozenset(days), start, (end - start) % _DAY_MINUTES or _DAY_MINUTES
    )


def _day(name: str) -> int:
    return next((i for i, day in enumerate(_DAYS) if len(name) > 1 and day.startswith(name)), -1)
