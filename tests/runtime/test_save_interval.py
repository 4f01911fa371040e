import numpy as np
import pytest

from gpugrid.runtime.save_interval import LONGEST_S, SHORTEST_S, save_interval_s


@pytest.mark.parametrize(("save_s", "mean_idle_s"), [(0.5, 600), (5, 3600), (10, 40_000)])
def test_the_interval_loses_about_the_least_under_random_evictions(save_s, mean_idle_s):
    spans = np.random.default_rng(0).exponential(mean_idle_s, 100_000)

    def loss(interval_s):
        return 1 - (spans // (interval_s + save_s)).sum() * interval_s / spans.sum()

    chosen = save_interval_s(save_s, 0, mean_idle_s)
    assert loss(chosen) < 1.02 * min(map(loss, np.geomspace(1, 10_000, 60)))


def test_with_no_estimate_saves_grow_rarer_as_the_attempt_lasts():
    intervals = [save_interval_s(0.1, ran_s, None) for ran_s in (0, 60, 3600)]
    assert intervals[0] < 2 < intervals[1] < 20 < intervals[2]


def test_the_interval_is_bounded_unless_the_user_sets_it():
    assert save_interval_s(0, 0, 0) == SHORTEST_S
    assert save_interval_s(600, 0, 1e6) == LONGEST_S
    assert save_interval_s(600, 0, 1e6, every_s=0.1) == 0.1
