import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpugrid.bench.search import peers
from gpugrid.bench.search.noise import MB, Noise
from gpugrid.errors import JobError


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    noise = Noise(tmp_path_factory.mktemp("bench") / "noise", words=1000)
    for size in (4 * MB, 65 * MB):
        noise.grow_to(size)
    yield noise
    noise.path.unlink()


def test_the_check_tells_right_offsets_from_wrong(noise):
    right = peers.numpy_fifths(noise.values)
    noise.check("NumPy", right, noise.fifth_offsets)
    for wrong in (right[:-1], right + (right == right[-1])):
        with pytest.raises(JobError, match="wrong offsets"):
            noise.check("it", wrong, noise.fifth_offsets)


def test_ripgrep_finds_the_planted_words(noise):
    if not shutil.which("rg"):
        pytest.skip("ripgrep is not installed")
    noise.check("rg", peers.ripgrep(noise.words, noise.path), noise.word_offsets)


def test_aho_corasick_finds_the_planted_words(noise):
    pytest.importorskip("ahocorasick_rs")
    with ThreadPoolExecutor(2) as pool:
        found = peers.aho_corasick(noise.words, pool)(noise.path)
    noise.check("it", found, noise.word_offsets)
