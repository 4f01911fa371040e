"""The ordered window, driven by the smallest operation there is."""

import math
import time
from functools import partial

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpugrid import Grid, JobError
from gpugrid.client.operation import Operation, Result, Route, Task
from gpugrid.data.files import NotVisible
from gpugrid.operations.common.reading import open_input
from gpugrid.operations.fft.options import FftOptions
from gpugrid.operations.fft.plan import plan_for
from gpugrid.operations.map.options import MapPlan
from gpugrid.operations.search.options import SearchOptions
from gpugrid.operations.search.plan import make_plan
from gpugrid.options import with_defaults


def square(numbers, fates, route, context):
    """Does as many of `numbers` as the first one's fate says, after a pause."""
    most, pause_ms, needs = fates[numbers[0]]
    time.sleep(pause_ms / 1e3)
    if route > needs:
        raise NotVisible
    if not most:
        raise JobError(f"{numbers[0]} failed")
    return {number: number**2 for number in numbers[:most]}


class Squares(Operation):
    kind, rates, route = "squares", (), Route.WRITTEN

    def __init__(self, fates, step):
        super().__init__()
        self.fates, self.step, self.uncut = fates, step, list(range(len(fates)))

    @property
    def position(self):
        return self.uncut[0] if self.uncut else math.inf

    def cut(self, executor):
        numbers, self.uncut = self.uncut[: self.step], self.uncut[self.step :]
        call = partial(square, numbers, self.fates, self.route)
        return Task(call, numbers[0], self.route, len(numbers)) if numbers else None

    def put_back(self, task):
        self.uncut = sorted(self.uncut + task.call.args[0])

    def receive(self, task, outcome):
        self.uncut = sorted(self.uncut + [n for n in task.call.args[0] if n not in outcome.value])
        return [Result(number, value, 1, 1) for number, value in outcome.value.items()]

    def combine(self, values):
        yield from values


@pytest.fixture(scope="module")
def grid():
    with Grid(device="cpu") as grid:
        yield grid


@settings(max_examples=40)
@given(
    fates=st.lists(
        st.tuples(st.integers(1, 5), st.integers(0, 2), st.integers(0, 40)), max_size=60
    ),
    step=st.integers(1, 5),
)
def test_each_result_comes_once_and_in_order_however_tasks_end(grid, fates, step):
    assert list(grid._run(Squares(fates, step))) == [n**2 for n in range(len(fates))]
    assert grid.summary["chunks"] == grid.summary["bytes_in"] == len(fates)


def test_a_failure_comes_after_the_slower_results_before_it(grid):
    results = grid._run(Squares([(1, 50, 2), (1, 0, 2), (0, 0, 2), (1, 0, 2)], 1))
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(JobError, match="2 failed"):
        next(results)


def test_each_operations_plan_is_plain_data():
    fft = with_defaults(FftOptions, {"window": ("kaiser", 8), "average": 2, "rate": "2.4M"})
    search = partial(with_defaults, SearchOptions)
    for plan in (
        plan_for(open_input(np.zeros(64, np.complex64), fft), 8, fft),
        make_plan(b"", ["one", b"two"], search({"ignore_case": True})),
        make_plan(b"", None, search({"type": "i16be", "where": "3 < v % 7 < 6"})),
        MapPlan("auto", "raise"),
    ):
        assert msgspec.json.decode(msgspec.json.encode(plan), type=type(plan)) == plan
