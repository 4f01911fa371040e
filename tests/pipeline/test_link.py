import pytest

from gpugrid.pipeline.link import rates


def test_each_direction_gets_its_own_shared_rate():
    # Together, the download ends after 4 s. The upload has moved 8 by then, and does 4 alone.
    assert rates(12, (2, 3), (4 + 4 / 6, 4)) == pytest.approx((6, 4, 2, 3))


@pytest.mark.parametrize("together_s", [(0.5, 0.5), (1, 9), (9, 1)])
def test_noise_gives_no_shared_rate_that_is_impossible(together_s):
    link = rates(10, (1, 1), together_s)
    assert 0 < link.upload_shared <= link.upload and 0 < link.download_shared <= link.download
