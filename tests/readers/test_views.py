import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpugrid.data.buffers import Memory
from gpugrid.readers.views import ColumnMajor, Extents, SlicedArray

FRACTIONS = st.tuples(st.floats(0, 1), st.floats(0, 1))


def check(source, expected, fractions):
    start, stop = sorted(int(fraction * len(expected)) for fraction in fractions)
    assert source.size == len(expected)
    assert source.read(start, stop - start).tobytes() == expected[start:stop]


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99))), FRACTIONS)
def test_extents_read_as_their_concatenation(ranges, fractions):
    whole = np.arange(200, dtype=np.uint8)
    expected = b"".join(whole[offset : offset + size].tobytes() for offset, size in ranges)
    check(Extents(Memory(whole), ranges), expected, fractions)


@given(st.sampled_from([(1, 5), (7, 3), (3, 50), (9000, 3)]), FRACTIONS)
def test_any_layout_reads_as_c_order(shape, fractions):
    table = np.arange(np.prod(shape), dtype=">i4").reshape(shape, order="F")
    check(ColumnMajor(Memory(table.T), shape, table.dtype), table.tobytes(), fractions)
    for view in (table, table[::-1, ::2], table[-1]):
        check(SlicedArray(view), view.tobytes(), fractions)


def test_a_fortran_array_larger_than_one_tile():
    table = np.arange(1100 * 1000, dtype="i4").reshape((1100, 1000), order="F")
    check(ColumnMajor(Memory(table.T), table.shape, table.dtype), table.tobytes(), (0, 1))
