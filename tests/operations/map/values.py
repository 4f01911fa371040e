"""Classes and a function that a user might have in a module."""

import collections
import dataclasses
import errno

import numpy as np

RATE = 1
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Checked:
    """Its constructor converts its field, and runs again when it is unpickled."""

    values: np.ndarray

    def __post_init__(self):
        self.values = np.asarray(self.values)
        self.rank = self.values.ndim

    def __reduce__(self):
        return Checked, (self.values,)


class Refusal(ValueError):
    def __init__(self, code, detail):
        super().__init__(f"refused with {code}")
        self.code, self.detail = code, detail


class Vanished(OSError):
    def __init__(self, name):
        super().__init__(errno.ENOENT, "it has vanished", name)


def refuse(value):
    raise Refusal(3, value)


ANSWERS = {
    "echo": lambda value: value,
    "wrap": lambda value: {"pair": Pair(value, np.arange(2)), "checked": Checked([1, 2])},
    "name": lambda value: type(value).__name__,
    "refuse": refuse,
    "look up": lambda value: {}["missing"],
}


def answer(given):
    return ANSWERS[given[0]](given[1])
