import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpugrid.pipeline import ordering
from gpugrid.pipeline.ordering import (
    ORDERS,
    Cost,
    Link,
    best_order,
    fixed_order,
    lower_bound,
    makespan,
)

LINK = Link(53e9, 54e9, 43e9, 41e9)

amounts = st.integers(0, 9)
tasks = st.lists(st.builds(Cost, amounts, amounts, amounts), min_size=1, max_size=7)


def stepwise(costs, link):
    """The same model, from one event to the next."""
    left = [[float(amount) for amount in cost] for cost in costs]
    at, now = [0, 0, 0], 0.0  # the task that each stage has reached
    while at[2] < len(costs):
        busy = [at[0] < len(costs), at[1] < at[0], at[2] < at[1]]
        up, down = link[2:] if busy[0] and busy[2] else link[:2]
        rates = {stage: rate for stage, rate in enumerate((up, 1, down)) if busy[stage]}
        step, ended = min((left[at[stage]][stage] / rate, stage) for stage, rate in rates.items())
        for stage, rate in rates.items():
            left[at[stage]][stage] -= step * rate
        now += step
        at[ended] += 1
    return now


def seconds(costs, order):
    return makespan([costs[index] for index in order], LINK)


def mixed(seed, count, share):
    """A quarter of a second of work, with stages that vary apart."""
    parts = 8 ** np.random.default_rng(seed).random((3, count))
    parts *= [[(1 - share) * 6.7e9], [share / 4], [(1 - share) * 6.7e9]] / parts.sum(1)[:, None]
    return [Cost(*map(float, column)) for column in parts.T]


def test_fixed_orders():
    sizes = [30, 10, 80, 20, 50, 70, 40, 60]
    by_name = {name: [sizes[i] for i in fixed_order(name, sizes)] for name in ORDERS[1:]}
    assert by_name == {
        "organ-pipe": [10, 30, 50, 70, 80, 60, 40, 20],
        "ascending": sorted(sizes),
        "descending": sorted(sizes, reverse=True),
        "given": sizes,
    }
    assert fixed_order("organ-pipe", [5] * 4) == [0, 1, 2, 3]


@given(tasks)
@settings(max_examples=300)
def test_the_model_agrees_with_a_stepwise_simulation_and_respects_the_bound(costs):
    link = Link(2.0, 3.0, 1.5, 1.0)
    assert makespan(costs, link) == pytest.approx(stepwise(costs, link))
    assert makespan(costs, link) >= lower_bound(costs, link) - 1e-9


def test_copies_in_both_directions_slow_each_other():
    # One second up; one second up and down at half speed, which takes two; one second down.
    assert makespan([Cost(1, 0, 1)] * 2, Link(1, 1, 0.5, 0.5)) == 4


@pytest.mark.parametrize("share", [0.1, 0.3, 0.5, 0.9])
def test_the_planner_is_close_to_brute_force_and_never_behind_a_fixed_order(share):
    gaps = []
    for seed in range(15):
        costs = mixed(seed, 3 + seed % 4, share)
        order = best_order(costs, LINK)
        assert sorted(order) == list(range(len(costs)))
        sizes = [up + down for up, _, down in costs]
        fixed = min(seconds(costs, fixed_order(name, sizes)) for name in ORDERS[1:])
        assert seconds(costs, order) <= 1.003 * fixed
        best = min(makespan(each, LINK) for each in itertools.permutations(costs))
        gaps.append(seconds(costs, order) / best - 1)
    assert max(gaps) < 0.02
    assert np.mean(gaps) < 0.003


def test_the_planner_beats_every_fixed_order_when_stages_vary_apart():
    gains = []
    for seed in range(10):
        costs = mixed(seed, 8, 0.3)
        sizes = [up + down for up, _, down in costs]
        fixed = min(seconds(costs, fixed_order(name, sizes)) for name in ORDERS[1:])
        gains.append(1 - seconds(costs, best_order(costs, LINK)) / fixed)
    assert np.mean(gains) > 0.05


def test_the_search_stops_where_the_usual_orders_are_all_alike(monkeypatch):
    tried = []
    monkeypatch.setattr(ordering, "makespan", lambda *args: tried.append(args) or makespan(*args))
    best_order([Cost(size, size / 2e11, size) for size in np.linspace(2e8, 3e8, 8)], LINK)
    assert len(tried) == 6
    best_order(mixed(0, 8, 0.3), LINK)
    assert len(tried) > 50


@given(tasks)
def test_every_task_is_planned_once_also_if_some_cost_nothing(costs):
    assert sorted(best_order(costs, Link(2.0, 3.0, 1.5, 1.0))) == list(range(len(costs)))
