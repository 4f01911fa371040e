import io
import tracemalloc

import matplotlib.image
import numpy as np
import pytest

from gpugrid.operations.fft.plot import Picture

BRIGHTEST = np.array([253, 231, 36])  # the top of the colour scale
PANEL = np.s_[50:670, 100:1200]


def picture(bins, rows, channels=1, title="capture"):
    frequencies = np.fft.fftfreq(bins, 1e-6) + 433e6
    return Picture(frequencies, rows, 0.01, 2.0, channels, title, "dB", True)


def pixels(drawn):
    drawn.save(file := io.BytesIO())
    file.seek(0)
    return np.round(matplotlib.image.imread(file)[..., :3] * 255)


@pytest.mark.parametrize(
    ("known", "row", "bin", "down", "across"),
    [(True, 0, 1500, 0, 0), (False, 4802, 1499, 1, 1), (False, 1200, 750, 0.25, 0.75)],
)
def test_one_loud_value_shows_in_its_place(known, row, bin, down, across):
    power = np.ones((1, 4803, 3000), np.float32)
    power[0, row, bin] = 1e4
    power[0, row - 1] = np.nan
    drawn = picture(3000, 4803 if known else None)
    for block in np.split(power, [1, 8, 8, 700, 4000], axis=1):
        drawn.add(block)
    panel = pixels(drawn)[PANEL]
    found = np.argwhere(np.abs(panel - BRIGHTEST).max(axis=2) <= 2)
    assert 0 < len(found) < 20
    np.testing.assert_allclose(found.mean(axis=0) / panel.shape[:2], (down, across), atol=0.01)


def test_a_narrow_line_shows_in_a_spectrum():
    power = np.ones((1, 1, 2**20), np.float32)
    power[0, 0, 2**18] = 1e6
    drawn = picture(2**20, 1)
    drawn.add(power)
    upper = pixels(drawn)[PANEL][:300]
    columns = np.argwhere(upper[..., 2] - upper[..., 0] > 50)[:, 1]
    assert columns.mean() / upper.shape[1] == pytest.approx(0.75, abs=0.01)


def test_memory_does_not_grow_with_the_rows():
    drawn, block = picture(64, None), np.ones((1, 5000, 64), np.float32)
    tracemalloc.start()
    for _ in range(100):
        drawn.add(block)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < block.nbytes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("value", "shape"),
    [(np.nan, (1, 2, 4)), (0, (2, 1, 1)), (np.inf, (9, 1, 2)), (1, (1, 0, 4))],
)
def test_odd_values_shapes_and_titles_still_draw(value, shape):
    drawn = picture(shape[2], None, shape[0], title="$\\frac{ 録音 \udcff\n$")
    drawn.add(np.full(shape, value, np.float64))
    assert pixels(drawn)[:40].min() == 0  # the title's ink
