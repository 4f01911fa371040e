import codecs

import pytest

from gpugrid.errors import InputError
from gpugrid.operations.search.patterns import pattern_query, read_patterns

WORDS = ["pass word", "ímynd", "#1"]


def needles(patterns, encoding="utf-8", ignore_case=False):
    return pattern_query(patterns, encoding=encoding, ignore_case=ignore_case, labelled=True)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\n \t\r\n\r\n"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_pattern_file_as_editors_save_it(tmp_path, caplog, codec, end):
    (path := tmp_path / "words").write_bytes((end + end.join(WORDS)).encode(codec))
    assert read_patterns(path) == WORDS
    assert not caplog.text


def test_joined_files_and_a_big_endian_one(tmp_path):
    (path := tmp_path / "words").write_bytes("a\n".encode("utf-8-sig") + "b".encode("utf-8-sig"))
    assert read_patterns(path) == ["a", "b"]
    path.write_bytes(codecs.BOM_UTF16_BE + "a\r\nb".encode("utf-16-be"))
    assert read_patterns(path) == ["a", "b"]


@pytest.mark.parametrize(("line", "warning"), [(b"caf\xe9", "not UTF-8"), (b"key ", "blanks")])
def test_a_doubtful_line_is_taken_as_it_is_with_a_warning(tmp_path, caplog, line, warning):
    (path := tmp_path / "words").write_bytes(line + b"\n")
    assert needles(read_patterns(path)).query.values == line
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\xef\xbb\xbf\r\n", "no patterns"), (b"abc\0", "NUL"), (b"\xff\xfea", "not valid UTF-16")],
)
def test_a_useless_pattern_file_is_refused(tmp_path, content, cause):
    (path := tmp_path / "words").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_patterns(path)


@pytest.mark.parametrize(
    "text", ["DE AD ?? EF", "dead??ef", "0xDE, 0xAD, ?, 0xEF", r"\xde\xad\x??\xef", "de:ad:??:ef"]
)
def test_hex_as_people_write_it(text):
    assert list(needles([text], "hex").query) == [(b"\xde\xad\0\xef", b"\xff\xff\0\xff")]


@pytest.mark.parametrize(
    ("patterns", "encoding", "cause"),
    [
        (["DE A"], "hex", "two digits a byte"),
        (["?? ??"], "hex", "all wildcards"),
        ([""], "utf-8", "has 0 bytes"),
        (["x" * 8193], "utf-16", "has 16386 bytes"),
        ([], "utf-8", "no patterns"),
        (["x"], "utf-7", "unknown --encoding"),
        ([f"??{n:04x}" for n in range(1001)], "hex", "over 1,000"),
    ],
)
def test_bad_patterns_are_refused(patterns, encoding, cause):
    with pytest.raises(InputError, match=cause):
        needles(patterns, encoding)


def test_the_limit_is_100_000_different_patterns():
    patterns = [str(number) for number in range(100_000)]
    assert len(needles([*patterns, "0"]).query) == 100_000
    with pytest.raises(InputError, match="over 100,000"):
        needles([*patterns, "x"])
