"""Tells when a program has finished writing a checkpoint, from how its files change.

Programs write the files of a save in the same order each time. Once one of them is written a
second time, that order is known, and a save is complete when its last file is closed. Until
then, and when the usual last file does not come, a save is complete after a quiet spell.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

FIRST_QUIET_S = 3.0
ODD_QUIET_S = 60.0
SAME_MOMENT_S = 0.02  # file times are no finer than this
_MISSED_SAVES = 2  # a file that is not written anew in this many is no part of a save
_NUMBER = re.compile(r"\d+")
_NUMBERED_SAVE = re.compile(r"(?i)(?:step|epoch|iter|ckpt|checkpoint|save)[a-z]*[-_.=]?\d|\d\D*/")
_NUMBERED_PART = re.compile(r"(?i)(?:part|shard|rank|chunk|piece|layer|file)s?[-_.]?\d|\d-of-\d")


class Change(NamedTuple):
    """A file that is new, or differs from the last look."""

    name: str
    at_s: float
    continues: bool  # it was added to, or set aside as a backup, and not written anew


@dataclass
class Habit:
    """What is known of how a program saves. It passes from one attempt to the next."""

    order: list[str] = field(default_factory=list)  # the roles of a save's files
    is_known: bool = False
    parts: set[str] = field(default_factory=set)  # numbered names that are parts of one save
    most_parts: int = 16  # a higher number in a name is taken to count saves

    def role(self, name: str) -> str:
        """The same for a file and its successor, such as step-10/model and step-20/model."""
        number, part = _NUMBER.search(name), _NUMBERED_PART.search(name)
        if not number or (part and part.start() <= number.end()):
            return name
        if int(number[0]) < self.most_parts and not _NUMBERED_SAVE.search(name):
            return name
        series = _NUMBER.sub("#", name, count=1)
        return name if series in self.parts else series


class SaveDetector:
    """Is told of each change to the checkpoint's files, and says whether they are complete."""

    def __init__(self, habit: Habit, restored: Mapping[str, float], is_stuck: bool = False) -> None:
        """`is_stuck`: earlier attempts were lost without a save, so this one might be too."""
        self.habit, self._is_stuck = habit, is_stuck
        self._written_at = dict(restored)  # when each file was last written to
        self._turns: dict[str, dict[str, int]] = {}  # how often each other role was written since
        self._changed_at = 0.0

    def note(self, changes: Collection[Change], present: Collection[str]) -> None:
        for name, at_s, continues in sorted(changes, key=lambda change: change.at_s):
            if not continues:
                self._doubt_parts(at_s)
                self._begin(name)
            if not self.is_bystander(name):
                self._changed_at = max(self._changed_at, at_s)
            self._written_at[name] = at_s
        self._written_at = {name: self._written_at[name] for name in present}

    def is_bystander(self, name: str) -> bool:
        """Whether saves come and go while this file at most grows, as a log does."""
        return self._is_stale(self.habit.role(name))

    def is_complete(self, now_s: float) -> bool:
        """Given that no file is open for writing, apart from bystanders."""
        quiet_s = now_s - self._changed_at
        usual = [role for role in self.habit.order if not self._is_stale(role)]
        if not self.habit.is_known or not usual:
            return quiet_s >= FIRST_QUIET_S
        latest: dict[str, float] = {}
        for name, at_s in self._written_at.items():
            if (role := self.habit.role(name)) in usual:
                latest[role] = max(at_s, latest.get(role, 0.0))
        if latest.get(usual[-1], -1.0) >= max(latest.values(), default=0.0) - SAME_MOMENT_S:
            return len(usual) == 1 or quiet_s >= SAME_MOMENT_S
        return quiet_s >= ODD_QUIET_S

    def _doubt_parts(self, at_s: float) -> None:
        """model_1, model_2 and so on may be the parts of one save, but not if they never pause."""
        habit, first_s = self.habit, min(self._written_at.values(), default=at_s)
        if self._is_stuck and not habit.is_known and at_s - first_s > FIRST_QUIET_S:
            habit.most_parts = 0
            habit.order = list(dict.fromkeys(map(habit.role, habit.order)))

    def _begin(self, name: str) -> None:
        habit = self.habit
        role = habit.role(name)
        siblings = [each for each in self._written_at if habit.role(each) == role]
        if name in siblings and len(siblings) > 1:  # so these do not follow each other
            habit.parts.add(role)
            by_time = sorted(self._written_at, key=self._written_at.__getitem__)
            habit.order, role = list(dict.fromkeys(map(habit.role, by_time))), name
        if role in habit.order:
            habit.is_known = True
        elif not habit.is_known:
            habit.order.append(role)
        for each in {*habit.order, *map(habit.role, self._written_at)}:
            turns = self._turns.setdefault(each, {})
            turns[role] = turns.get(role, 0) + 1
        self._turns[role] = {}

    def _is_stale(self, role: str) -> bool:
        return max(self._turns.get(role, {}).values(), default=0) >= _MISSED_SAVES
