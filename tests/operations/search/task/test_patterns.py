import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpugrid.operations.search.patterns import pattern_query

# Letters in both cases, and bytes that differ only in the same bit.
ALPHABET = b"aAb\x00 \xff"


def strings(least, most):
    return st.lists(st.sampled_from(ALPHABET), min_size=least, max_size=most).map(bytes)


def needles(patterns, encoding="utf-8", ignore_case=False):
    return pattern_query(patterns, encoding=encoding, ignore_case=ignore_case, labelled=True)


def reference(data, expressions, align=1, within=None):
    return sorted(
        [match.start(), expressions.index(expression)]
        for expression in set(expressions)
        for match in re.finditer(b"(?s)(?=%s)" % expression, data)
        if match.start() % align == 0 and (within is None or match.start() in within)
    )


@st.composite
def cuts(draw):
    align = draw(st.sampled_from([1, 1, 2, 7]))
    earlier = draw(st.none() | st.sets(st.integers(0, 300), min_size=20))
    return {
        "align": align,
        "within": earlier and np.array(sorted({at - at % align for at in earlier}), np.int64),
        "most_hits": draw(st.sampled_from([13, 40, 2**20])),
        "chunk_bytes": draw(st.sampled_from([5, 64, 4096])),
    }


@settings(max_examples=150)
@given(st.lists(strings(1, 10), min_size=1, max_size=12), st.booleans(), cuts(), st.data())
def test_literals_equal_the_reference(find, patterns, ignore_case, cut, draws):
    pieces = st.lists(st.sampled_from(patterns) | strings(1, 3), min_size=5, max_size=50)
    data = b"".join(draws.draw(pieces))
    fold = bytes.lower if ignore_case else bytes
    expressions = [re.escape(fold(pattern)) for pattern in patterns]
    expected = reference(fold(data), expressions, cut["align"], cut["within"])
    assert find(data, needles(patterns, ignore_case=ignore_case), **cut) == expected


HEX = {"61": b"a", "00": b"\0", "ff": b"\xff", "??": b".", "?1": b"[aA]", "6?": b"[ab]"}
HEX_PATTERNS = st.lists(st.sampled_from(list(HEX)), min_size=1, max_size=5).filter(
    lambda groups: set(groups) != {"??"}
)


@given(strings(20, 300), st.lists(HEX_PATTERNS, min_size=1, max_size=4), cuts())
def test_wildcards_equal_the_reference(find, data, patterns, cut):
    expressions = [b"".join(HEX[group] for group in groups) for groups in patterns]
    expected = reference(data, expressions, cut["align"], cut["within"])
    assert find(data, needles(map(" ".join, patterns), "hex"), **cut) == expected


@pytest.mark.parametrize("encoding", ["utf-16le", "utf-16be"])
def test_ignoring_case_in_utf16_leaves_other_letters_alone(find, encoding):
    # Ł and š are U+0141 and U+0161, whose low bytes are A and a.
    data = "xŁ xš XŁ".encode(encoding)
    assert find(data, needles(["xŁ"], encoding, ignore_case=True)) == [[0, 0], [12, 0]]


def test_the_longest_patterns_must_match_to_their_ends(find):
    long = np.random.default_rng(1).bytes(16384)
    data = long[:-1] + b"x" + long + long[:-1]
    masked = "??" * 100 + long[100:].hex()
    hits = find(data, needles([long.hex(), masked], "hex"), chunk_bytes=4096)
    assert hits == [[16384, 0], [16384, 1]]


def test_thousands_of_patterns_that_share_a_long_prefix(find):
    patterns = [b"https://example.org/%d" % number for number in range(3000)]
    data = b"..https://example.org/2999 https://example.org/x https://example.org/"
    assert find(data, needles(patterns)) == [[2, 2], [2, 29], [2, 299], [2, 2999]]


def test_every_byte_matches_twice(find):
    size = 200_001
    hits = find(bytes(size), needles([b"\0\0", b"\0"]), most_hits=90_001)
    expected = np.column_stack([np.arange(size).repeat(2), np.tile([0, 1], size)])
    np.testing.assert_array_equal(hits, np.delete(expected, -2, axis=0))
