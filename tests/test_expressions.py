import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpugrid.errors import InputError
from gpugrid.expressions import check_rank, check_require, unmet
from gpugrid.expressions.terms import FACTS
from gpugrid.units import GIB

CARD = {
    "name": "Desk-7",
    "model": "NVIDIA GeForce RTX 4090",
    "backend": "cuda",
    "labels": ("lab2", "quiet"),
    "driver": "550.100.04",
    "vram": 24 * GIB,
    "idle": 900.0,
    "compute_capability": 8.9,
    "score": 120.0,
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("vram >= 8GiB", True),
        ("VRAM>=8 gb && !(idle < 10min)", True),
        ("16GiB < vram <= 20GiB", False),
        ("idle > 1h or score / 2 == 60", True),
        ("idle >= 15m", True),
        ("compute_capability >= 8 and backend = 'cuda'", True),
        ("driver >= 550.54", True),
        ("driver == 550 and driver < 550.100.5", True),
        ("'rtx' in model", True),
        ("model like '*RTX 30??'", False),
        ("name in ['desk-7', 'desk-8']", True),
        ("name not in ('desk-7', 'desk-8')", False),
        ("\u201clab2\u201d\xa0in labels", True),
        ("'lab' in labels", False),
        ("double > 0", None),
        ("not double > 0", None),
        ("double > 0 or vram > 0", True),
        ("score / 0 > 1", None),
    ],
)
def test_conditions(text, expected):
    assert check_require(text).evaluate(CARD) is expected


def test_a_rank_adds_numbers_and_conditions():
    assert check_rank("100 * ('lab2' in labels) - vram / 1GiB").evaluate(CARD) == 76


def test_only_the_parts_that_fail_are_named_with_their_values():
    condition = check_require("vram >= 32GiB and score > 1 and ('x' in labels or double > 1)")
    assert unmet(condition, CARD) == [
        "fails vram >= 32GiB (vram is 24.0 GiB)",
        "fails 'x' in labels or double > 1 (double is unknown, labels is ['lab2', 'quiet'])",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vrm >= 8GiB", "did you mean 'vram'"),
        ("name == desk7", "text goes in quotes"),
        ("vram >= 8GiG", "unknown unit"),
        ("vram >= 10min", "cannot compare size with time"),
        ("vram >= '8GiB'", "cannot compare size with text"),
        ("labels == 'lab2'", "in labels"),
        ("vram", "not a condition"),
        ("vram >=", "ends early"),
        ("", "ends early"),
        ("(vram > 1", r"expected '\)'"),
        ("name.upper() == 'X'", "expected an operator"),
        ("__import__('os')", "not a fact"),
        ("9**9**9 > 1", "expected a fact"),
        ("(" * 17 + "true" + ")" * 17, "nests"),
        ("1+" * 150 + "1 > 0", "200 words"),
        (" " * 1001, "1000 characters"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(text, message):
    with pytest.raises(InputError, match=f"^require: .*{message}"):
        check_require(text)


numbers = st.recursive(
    st.sampled_from(["score", "compute_capability", "0", "2", "7.5"]),
    lambda part: (
        st.builds("{} {} {}".format, part, st.sampled_from("+-*"), part)
        | part.map("({})".format)
        | part.map("-{}".format)
    ),
    max_leaves=4,
)
conditions = st.recursive(
    st.builds("{} {} {}".format, numbers, st.sampled_from(["<", "<=", "==", "!=", ">"]), numbers),
    lambda part: (
        st.builds("{} {} {}".format, part, st.sampled_from(["and", "or"]), part)
        | part.map("not {}".format)
        | part.map("({})".format)
    ),
    max_leaves=4,
)


@given(conditions)
def test_precedence_is_pythons(text):
    assert check_require(text).evaluate(CARD) == eval(text, {}, CARD)


WORDS = [
    *FACTS,
    *[
        "(",
        ")",
        "[",
        "]",
        ",",
        "and",
        "or",
        "not",
        "in",
        "like",
        "<",
        "==",
        "-",
        "*",
        "/",
        "'a'",
        "0",
        "1e99",
        "8GiB",
        "5min",
        "1.2.3",
        "true",
        "'",
        ".",
    ],
]


@given(st.lists(st.sampled_from(WORDS), max_size=7).map(" ".join) | st.text(max_size=20))
def test_any_text_is_refused_or_gives_a_number(text):
    with contextlib.suppress(InputError):
        term = check_rank(text)
        for facts in (CARD, {}):
            assert isinstance(term.evaluate(facts), int | float | None)
