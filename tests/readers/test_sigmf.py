import json
import tarfile

import pytest

from gpugrid.errors import InputError
from gpugrid.readers.opening import open_recording
from gpugrid.samples import SampleFormat
from tests.readers.helpers import SAMPLES, content


def core(fields):
    return {f"core:{key}": value for key, value in fields.items()}


def write(folder, captures=(), samples=SAMPLES, stem="rec.v1", encoding="utf-8", **fields):
    top = core({"datatype": "ci16_le", "author": "Zoë", **fields})
    document = {"global": top, "captures": [core(capture) for capture in captures]}
    (folder / (fields.get("dataset") or f"{stem}.sigmf-data")).write_bytes(samples)
    meta = folder / f"{stem}.sigmf-meta"
    meta.write_text(json.dumps(document, ensure_ascii=False), encoding)
    return meta


def pack(folder, mode="w"):
    files = sorted(folder.iterdir())
    with tarfile.open(folder / "packed.sigmf", mode) as tar:
        for file in files:
            tar.add(file, f"./packed/{file.name}")
    return folder / "packed.sigmf"


@pytest.mark.parametrize(
    "name", ["rec.v1.sigmf-meta", "rec.v1.sigmf-data", "rec.v1", "packed.sigmf", "packed"]
)
def test_opens_by_either_file_the_stem_or_the_archive(tmp_path, name):
    write(tmp_path, [{"sample_start": 0, "frequency": 5990100000}], sample_rate=2e6, num_channels=2)
    pack(tmp_path)
    recording = open_recording(tmp_path / name)
    layout = recording.layout
    assert (layout.rate_hz, layout.center_hz, layout.channels) == (2e6, 5990100000, 2)
    assert (content(recording), recording.warnings) == (SAMPLES, ())


@pytest.mark.parametrize("domain", "rc")
@pytest.mark.parametrize("order", ["_le", "_be"])
def test_every_datatype(tmp_path, domain, order):
    for name in ("f32", "f64", "i32", "i16", "u32", "u16", "i8", "u8"):
        kind, width = {"f": "float", "i": "int", "u": "uint"}[name[0]], int(name[1:]) // 8
        suffix = order if width > 1 else ""
        recording = open_recording(write(tmp_path, datatype=domain + name + suffix))
        assert recording.layout.format == SampleFormat(kind, width, domain == "c", suffix == "_be")
        assert not recording.warnings


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("name", ["rec.v1.sigmf-meta", "rec.v1.bin", "packed.sigmf"])
def test_headers_and_trailer_are_left_out_and_retunes_listed(tmp_path, name, offset):
    captures = [
        {"sample_start": offset, "header_bytes": 3, "frequency": 1e6},
        {"sample_start": offset + 2, "frequency": 1e6},
        {"sample_start": offset + 5, "header_bytes": 7, "frequency": 2e6},
    ]
    stored = b"abc" + SAMPLES[:20] + b"header2" + SAMPLES[20:] + b"end"
    write(tmp_path, captures, stored, dataset="rec.v1.bin", trailing_bytes=3, offset=offset)
    pack(tmp_path)
    recording = open_recording(tmp_path / name)
    assert content(recording) == SAMPLES
    assert recording.layout.retunes == ((5, 2e6),)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_metadata_saved_on_windows_is_read(tmp_path, encoding):
    meta = write(tmp_path, encoding=encoding, sample_rate="48000", num_channels=2.0)
    layout = open_recording(meta).layout
    assert (layout.rate_hz, layout.channels) == (48000, 2)


def test_options_beat_metadata_which_beats_the_name(tmp_path):
    meta = write(tmp_path, stem="g001_433.92M_250k", sample_rate=1e6)
    layout = open_recording(meta).layout
    assert (layout.rate_hz, layout.center_hz) == (1e6, 433.92e6)
    layout = open_recording(meta, rate_hz="2.4M", center_hz=0).layout
    assert (layout.rate_hz, layout.center_hz) == (2.4e6, 0)


def test_the_fingerprint_covers_the_metadata(tmp_path):
    meta = write(tmp_path)
    before = open_recording(meta).fingerprint
    meta.write_text(meta.read_text().replace("ci16", "cf32"))
    assert open_recording(meta).fingerprint != before


def test_samples_that_end_before_a_capture_warn(tmp_path):
    recording = open_recording(write(tmp_path, [{"sample_start": 99, "header_bytes": 4}]))
    assert content(recording) == SAMPLES
    assert "truncated" in recording.warnings[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"datatype": "cf12_le"},
        {"datatype": None},
        {"sample_rate": 0},
        {"sample_rate": "48,000"},
        {"sample_rate": float("nan")},
        {"num_channels": 0},
        {"num_channels": 1.5},
        {"num_channels": True},
        {"trailing_bytes": -1},
        {"metadata_only": True},
        {"dataset": "./x.bin"},
    ],
    ids=str,
)
def test_a_wrong_field_is_named(tmp_path, fields):
    with pytest.raises(InputError, match=f"sigmf-meta: core:{next(iter(fields))}"):
        open_recording(write(tmp_path, **fields))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ("[" * 5000, "not valid JSON"),
        ("[]", '"global"'),
        ('{"global": {"core:datatype": "ci8"}, "captures": 3}', '"captures"'),
        ('{"global": {"core:datatype": "ci8", "core:datatype": "cu8"}}', "given twice"),
    ],
    ids=range(5),
)
def test_malformed_metadata_is_refused(tmp_path, text, cause):
    meta = write(tmp_path)
    meta.write_text(text)
    with pytest.raises(InputError, match=cause):
        open_recording(meta)


def test_half_a_recording_names_the_other_half(tmp_path):
    write(tmp_path, stem="a").unlink()
    with pytest.raises(InputError, match=r"no \.sigmf-meta"):
        open_recording(tmp_path / "a.sigmf-data")
    write(tmp_path, stem="b").with_suffix(".sigmf-data").unlink()
    with pytest.raises(InputError, match=r"b\.sigmf-data"):
        open_recording(tmp_path / "b")


@pytest.mark.parametrize(("mode", "cause"), [("w", "holds 2 SigMF"), ("w:gz", "uncompressed")])
def test_an_ambiguous_or_compressed_archive_is_refused(tmp_path, mode, cause):
    write(tmp_path, stem="a")
    write(tmp_path, stem="b")
    with pytest.raises(InputError, match=cause):
        open_recording(pack(tmp_path, mode))


def test_a_given_centre_holds_after_a_retune(tmp_path):
    captures = [{"sample_start": 0, "frequency": 1e6}, {"sample_start": 5, "frequency": 2e6}]
    layout = open_recording(write(tmp_path, captures), center_hz="7M").layout
    assert (layout.center_at(0), layout.center_at(5)) == (7e6, 7e6)
