import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpugrid.errors import InputError
from gpugrid.operations.search.patterns import value_query

INTEGERS = ["i1", "u1", "<i2", ">u2", "<i4", ">i4", "<u4", ">i8", "<u8"]
FLOATS = ["<f2", "<f4", ">f4", "<f8"]

# Each is valid NumPy too. Several tests in one save the GPU a compilation for each.
FOR_ALL = [
    "v == 0",
    "(v % 5 == 3) ^ (v // 7 < 2) ^ (abs(v) >= 100) ^ (-v > 3) ^ (v * v + 1 <= 26) ^ (v - 9 > v)",
    "(v / 3 > 1.35) ^ (100 % v == 2) ^ (100 // v == 14) ^ (v * 0.1 == 0.5) ^ (v % 0 == 0)",
    "isnan(v) ^ isinf(v // 0) ^ ~isfinite(v) ^ (v != v + 1) ^ (v < 2**70) ^ (v > -1)",
]
FOR_SIGNED = ["(v % -5 == -2) ^ (v // -7 == 1) ^ (v // -1 < 0) ^ (v % -1 == 0) ^ (abs(v) < 0)"]
FOR_INTEGERS = ["(v & 6 == 2) ^ (~v | 1 > 9) ^ (v << 3 < 0 + v) ^ (v >> v < 0) ^ (1 << v > 4)"]
FOR_FLOATS = ["(v == 1.35) ^ (v % 0.1 < 0.05) ^ (v // 0.1 % 2 == 1) ^ (v / 4 > 0) ^ (v < 1e300)"]


def samples(dtype):
    dtype, rng = np.dtype(dtype), np.random.default_rng(7)
    if dtype.kind == "f":
        tiny = np.finfo(dtype).smallest_subnormal
        edges = [np.nan, np.inf, -np.inf, -0.0, 1.35, tiny, -tiny, *np.arange(-50, 50) / 10]
    else:
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    small = np.arange(-130, 130).astype(dtype)
    return np.array(edges, dtype).tobytes() + small.tobytes() + rng.bytes(3003)


def reference(data, dtype, where, align):
    width = np.dtype(dtype).itemsize
    offsets = np.arange(0, len(data) - width + 1, align)
    v = np.frombuffer(b"".join(data[at : at + width] for at in offsets), dtype)
    with np.errstate(all="ignore"):
        return offsets[eval(where, vars(np).copy(), {"v": v}).astype(bool)].tolist()


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_every_operation_equals_numpy(find, dtype):
    data = samples(dtype)
    conditions = FOR_ALL + (FOR_FLOATS if "f" in dtype else FOR_INTEGERS)
    for where in conditions + FOR_SIGNED * ("u" not in dtype):
        needles = value_query(np.dtype(dtype), where)
        for align in (1, np.dtype(dtype).itemsize):
            hits = find(data, needles, align=align, chunk_bytes=1501)
            assert hits == reference(data, dtype, where, align), where


def combined(parts):
    operators = st.sampled_from(["+", "-", "*", "/", "//", "%", "&", "|", "^", "<", "==", ">="])
    numbers = st.sampled_from(["0", "3", "-1", "-7", "127", "300", "2**40", "0.5", "1.35"])
    return (
        st.builds("({} {} {})".format, parts, operators, parts | numbers)
        | st.builds("({} {} {})".format, numbers, operators, parts)
        | st.builds("{}({})".format, st.sampled_from(["-", "~", "abs", "isnan"]), parts)
    )


@settings(max_examples=60)
@given(st.sampled_from(INTEGERS + FLOATS), combined(st.recursive(st.just("v"), combined)))
def test_any_expression_equals_numpy_or_is_refused_as_numpy_refuses_it(find, dtype, where):
    data, expected, hits = samples(dtype), None, None
    with contextlib.suppress(TypeError, OverflowError):
        expected = reference(data, dtype, where, 1)
    with contextlib.suppress(InputError):
        hits = find(data, value_query(np.dtype(dtype), where))
    assert hits == expected


@pytest.mark.parametrize(
    ("type", "values", "where", "offsets"),
    [
        ("f32", np.float32([1.0, 1.35, 1.6]), "v == 1.35", [4]),
        ("i16", np.int16([9, 10, 19, 20]), "10 <= v < 20", [2, 4]),
        ("i8", np.int8([0, 1, 2, 3]), "not v or (v & 1 and v != 0x03)", [0, 1]),
        ("u64", np.uint64([2**64 - 1, 2**64 - 2]), "v == 18446744073709551615", [0]),
        ("u8", np.uint8([255, 0]), "v == -1 or v == 256", []),
        ("f64be", np.array([np.nan, np.inf], ">f8"), "v == nan or v == inf", [8]),
    ],
)
def test_conditions_as_people_write_them(find, type, values, where, offsets):
    assert find(values.tobytes(), value_query(type, where), align=values.itemsize) == offsets


def test_earlier_offsets_are_the_only_candidates(find):
    within = np.array([1, 6, 7, 50], np.int64)
    assert find(bytes(10), value_query("i32", "v == 0"), within=within) == [1, 6]


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("__import__('os').getpid() == v", "not allowed"),
        ("v.real == 1", "not allowed"),
        ("v == '1'", "not allowed"),
        ("v == 1); return; (", "not a condition"),
        ("v = 5", "not a condition"),
        ("", "not a condition"),
        ("1234", "does not test v"),
        ("x == 1", "called v"),
        ("v == 9**9**9", "too large"),
        ("v == 1 / 0", "undefined"),
        ("v ** 2 == 4", r"v \* v"),
        ("v + 2**40 == 0", "does not fit in int32"),
        ("v & 0.5", "does not apply"),
        ("-" * 1900 + "v", "too long"),
        ("0 < (" * 30 + "v" + ") < 2" * 30, "too long"),
    ],
    ids=range(15),
)
def test_anything_else_is_refused(where, cause):
    with pytest.raises(InputError, match=cause):
        value_query("i32", where)
