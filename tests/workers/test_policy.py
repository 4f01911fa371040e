import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from gpugrid.config.lending import Idle
from gpugrid.units import GIB
from gpugrid.workers.idle.policy import Verdict, decide
from gpugrid.workers.idle.readings import Activity, Baseline, GpuProgram, Host, NoReading, Presence
from tests.workers.snapshots import card, quiet

SPIKE_S = 5.0
# Each gives the snapshot at a moment.
AT_ONCE = {
    "input": lambda now: quiet(presence=Presence(activities=(Activity("input", 0, now),))),
    "program": lambda _: card(programs=(GpuProgram(1, "blender", True),)),
    "pause": lambda _: quiet(paused_until=math.inf),
    "battery": lambda _: quiet(host=Host(0.0, 8 * GIB, on_battery=True)),
    "failure": lambda _: quiet(host=NoReading("hangs")),
    "lost": lambda _: card(problem="lost"),
}
EVENTS = {"quiet": lambda _: quiet(), "cpu": lambda _: quiet(cpu=90.0), **AT_ONCE}

seconds = st.integers(0, 40).map(lambda quarters: quarters / 4)
settings = st.builds(Idle, after=seconds, settle=seconds)


def histories(kinds):
    """One event each quarter of a second."""
    spans = st.lists(st.tuples(st.sampled_from(kinds), st.integers(1, 50)), min_size=1, max_size=8)
    return spans.map(lambda spans: [kind for kind, count in spans for _ in range(count)])


anything = histories(["quiet"] * 6 + list(EVENTS))


def play(events, idle):
    verdict = Verdict()
    for step, event in enumerate(events):
        verdict = decide(verdict, EVENTS[event](step / 4), step / 4, idle, Baseline())
        yield verdict


@given(anything, settings)
def test_it_lends_only_when_the_owner_has_been_away_long_enough(events, idle):
    last, lent = {}, False
    for event, verdict in zip(events, play(events, idle), strict=True):
        last[event] = verdict.at
        assert verdict.idle == (not verdict.objections)
        if verdict.idle:
            assert event not in AT_ONCE
            assert verdict.at - last.get("input", -math.inf) > idle.after
            assert verdict.at - last.get("program", 0) >= idle.settle
            assert lent or event == "quiet"
            assert lent or verdict.at - last.get("cpu", 0) >= idle.settle
        lent = verdict.idle


@given(anything, settings)
def test_it_always_lends_again_and_knows_when(events, idle):
    steps = int(4 * max(idle.after, idle.settle, SPIKE_S)) + 2
    verdicts = list(play(events + ["quiet"] * steps, idle))[len(events) :]
    assert verdicts[-1].idle
    assert all(each.idle or each.at <= each.due_at < math.inf for each in verdicts)


@given(histories(["quiet", "cpu"]), settings)
def test_cpu_load_cannot_make_it_flap(events, idle):
    verdicts = list(play(events, idle))
    changes = [new.at for old, new in itertools.pairwise(verdicts) if old.idle != new.idle]
    assert all(later - earlier >= SPIKE_S for earlier, later in itertools.pairwise(changes))


def test_spikes_do_not_evict_but_lasting_load_does():
    spikes = (["quiet"] * 16 + ["cpu"] * 16) * 5
    assert all(each.idle for each in play(spikes, Idle(settle=0.0)))
    *_, last = play(["quiet"] + ["cpu"] * 21, Idle(settle=0.0))
    assert not last.idle


def test_a_hot_card_cools_down_before_it_works_again():
    verdict, lent = Verdict(), []
    for now, celsius in enumerate([87, 88, 87, 78, 77, 87]):
        verdict = decide(verdict, card(celsius=celsius), now, Idle(settle=0.0), Baseline())
        lent.append(verdict.idle)
    assert lent == [True, False, False, False, True, True]


@given(histories(["quiet", "input"]), settings, seconds)
def test_sensors_rest_only_while_the_owner_cannot_have_left_in_time(events, idle, span):
    last_input = -math.inf
    for event, verdict in zip(events, play(events, idle), strict=True):
        last_input = verdict.at if event == "input" else last_input
        expected = event == "input" or last_input + idle.after > verdict.at + span
        assert verdict.is_forbidden(verdict.at + span) == expected
