"""A small cache."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")


class Recent(OrderedDict[Hashable, T]):
    """Holds `most` values, and drops the one used longest ago. Its owner does the locking."""

    def __init__(self, most: int, before_drop: Callable[[], object] = bool) -> None:
        super().__init__()
        self._most, self._before_drop = most, before_drop

    def use(self, key: Hashable, make: Callable[[], T]) -> T:
        return self.put(key, self[key] if key in self else make())

    def put(self, key: Hashable, value: T) -> T:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self._most:
            self.drop_oldest()
        return value

    def drop_oldest(self) -> None:
        self._before_drop()
        self.popitem(last=False)
