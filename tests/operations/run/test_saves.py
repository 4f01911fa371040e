import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpugrid.operations.run.saves import FIRST_QUIET_S, Change, Habit, SaveDetector

WRITERS = {
    "one file in place": lambda n: ["model.pt"],
    "a new file each time": lambda n: [f"step-{n}.pt"],
    "three files in place": lambda n: ["model", "optimizer", "random"],
    "numbered files in place": lambda n: ["w0", "w1", "w2"],
    "a new folder each time": lambda n: [f"save-{n}/{each}" for each in ("b", "shard-1", "a")],
    "settings, then saves": lambda n: ["settings"] * (n == 0) + ["model", "optimizer"],
    "a best model at first": lambda n: ["last", "optimizer"] + ["best"] * (n < 2),
}


@pytest.mark.parametrize("writer", WRITERS)
@given(between_files_s=st.floats(0.06, 2.5), between_saves_s=st.floats(0.06, 100))
def test_only_whole_saves_are_taken_however_the_pauses_fall(
    writer, between_files_s, between_saves_s
):
    detector, now, present, taken = SaveDetector(Habit(), {}), 1000.0, set(), set()
    for save in range(7):
        for name in (names := WRITERS[writer](save)):
            present.add(name)
            detector.note([Change(name, now, continues=False)], present)
            now += between_saves_s if name == names[-1] else between_files_s
            if detector.is_complete(now):
                assert name == names[-1]
                taken.add(save)
    assert taken >= {4, 5, 6}


def test_a_first_save_is_taken_after_a_quiet_spell_and_later_attempts_need_none():
    detector = SaveDetector(habit := Habit(), {})
    detector.note([Change("a", 10, False), Change("b", 11, False)], "ab")
    assert not detector.is_complete(10.9 + FIRST_QUIET_S)
    assert detector.is_complete(11 + FIRST_QUIET_S)
    detector = SaveDetector(habit, {"a": 10, "b": 11})
    detector.note([Change("a", 50, False)], "ab")
    assert not detector.is_complete(50 + FIRST_QUIET_S)
    detector.note([Change("b", 55, False)], "ab")
    assert detector.is_complete(55.1)


@pytest.mark.parametrize("is_stuck", [False, True])
def test_low_numbers_that_never_pause_count_saves_once_attempts_have_been_lost(is_stuck):
    detector, names = SaveDetector(Habit(), {}, is_stuck), [f"model_{n}.pt" for n in range(6)]
    for at_s, name in enumerate(names):
        assert not detector.is_complete(at_s) or at_s > FIRST_QUIET_S
        detector.note([Change(name, at_s, False)], names[: at_s + 1])
    assert detector.is_complete(5.1) == is_stuck


def test_a_file_that_only_grows_stops_holding_saves_back():
    detector, both = SaveDetector(Habit(), {}), ["state", "history"]
    detector.note([Change("history", 0, False)], ["history"])
    for at_s in (1, 2):
        assert not detector.is_bystander("history")
        detector.note([Change("state", at_s, False), Change("history", at_s + 0.5, True)], both)
    assert detector.is_bystander("history")
    assert detector.is_complete(2.6)
