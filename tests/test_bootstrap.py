import pytest

from bootstrap import choose_extra


@pytest.mark.parametrize(
    ("driver", "cards", "extra"),
    [
        (13, [(9, 0)], "cuda13"),
        (13, [(7, 5)], "cuda13"),
        (13, [(8, 6), (6, 1)], "cuda12"),
        (12, [(8, 6)], "cuda12"),
        (11, [(8, 6)], None),
        (13, [], None),
    ],
)
def test_cupy_fits_the_driver_and_the_oldest_card(driver, cards, extra):
    assert choose_extra(driver, cards) == extra
