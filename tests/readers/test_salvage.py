from hypothesis import given
from hypothesis import strategies as st

from gpugrid.readers.salvage import add_range


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 9)), max_size=8))
def test_ranges_added_in_any_order_cover_just_their_bytes(pieces):
    ranges = []
    for start, size in pieces:
        add_range(ranges, start, start + size)
    covered = {at for start, size in pieces for at in range(start, start + size)}
    assert [at for start, stop in ranges for at in range(start, stop)] == sorted(covered)
    assert not any(stop in covered for _, stop in ranges)
