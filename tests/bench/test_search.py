import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpugrid.bench.search import peers
from gpugrid.bench.search.noise import MB, Haystack
from gpugrid.errors import JobError


@pytest.fixture(scope="module")
def haystack(tmp_path_factory):
    haystack = Haystack(tmp_path_factory.mktemp("bench") / "noise", words=1000)
    for size in (4 * MB, 65 * MB):
        haystack.grow_to(size)
    yield haystack
    haystack.path.unlink()


def test_the_check_tells_right_offsets_from_wrong(haystack):
    right = peers.numpy_fifths(haystack.values)
    haystack.check("NumPy", right, haystack.fifth_offsets)
    for wrong in (right[:-1], right + (right == right[-1])):
        with pytest.raises(JobError, match="wrong offsets"):
            haystack.check("it", wrong, haystack.fifth_offsets)


def test_ripgrep_finds_the_planted_words(haystack):
    if not shutil.which("rg"):
        pytest.skip("ripgrep is not installed")
    haystack.check("rg", peers.ripgrep(haystack.words, haystack.path), haystack.word_offsets)


def test_aho_corasick_finds_the_planted_words(haystack):
    pytest.importorskip("ahocorasick_rs")
    with ThreadPoolExecutor(2) as pool:
        found = peers.aho_corasick(haystack.words, pool)(haystack.path)
    haystack.check("it", found, haystack.word_offsets)
