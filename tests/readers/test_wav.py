import struct
import warnings

import numpy as np
import pytest
from scipy.io import wavfile

from gpugrid.errors import InputError
from gpugrid.readers.opening import open_recording
from gpugrid.samples import SampleFormat
from tests.readers.helpers import SAMPLES, chunk, content, wav_bytes

REFUSED = {
    "test-44100Hz-le-1ch-4bytes-early-eof-no-data.wav": "ends before its samples",
    "test-44100Hz-le-1ch-4bytes-incomplete-chunk.wav": "ends before its samples",
    "test-8000Hz-le-3ch-5S-24bit-inconsistent.wav": "inconsistent",
}


def scaled(recording):
    format, raw = recording.layout.format, content(recording)
    if format.kind == "float":
        values = np.frombuffer(raw, f"{'>' if format.big_endian else '<'}f{format.width}")
    else:
        order, signed = "big" if format.big_endian else "little", format.kind == "int"
        pieces = (raw[i : i + format.width] for i in range(0, len(raw), format.width))
        values = np.array([float(int.from_bytes(p, order, signed=signed)) for p in pieces])
    return (values - format.zero) / format.full_scale


def opened(tmp_path, raw, name="a.wav", **options):
    (tmp_path / name).write_bytes(raw)
    return open_recording(tmp_path / name, **options)


def test_each_public_file_is_read_as_scipy_reads_it_or_refused_by_cause(data):
    paths = sorted((data / "wav").iterdir())
    assert len(paths) == 22
    for path in paths:
        if path.name in REFUSED:
            with pytest.raises(InputError, match=REFUSED[path.name]):
                open_recording(path)
            continue
        recording = open_recording(path)
        assert bool(recording.warnings) == ("early-eof" in path.name)
        if "ulaw" in path.name:
            assert (recording.layout.format.kind, recording.samples) == ("ulaw", 9)
            continue
        with warnings.catch_warnings(action="ignore"):
            rate, stored = wavfile.read(path)
        scale = 1 if stored.dtype.kind == "f" else 2.0 ** (8 * stored.itemsize - 1)
        expected = stored.ravel() / scale - (stored.dtype.kind == "u")
        assert (recording.layout.rate_hz, recording.samples) == (rate, len(stored))
        np.testing.assert_allclose(scaled(recording), expected, rtol=1e-15)


@pytest.mark.parametrize("declared", [0, 16, 0x7FFFF000, 0xFFFFFFFF])
def test_a_killed_recorder_loses_no_samples(tmp_path, declared):
    recording = opened(tmp_path, wav_bytes(declared=declared))
    assert content(recording) == SAMPLES
    assert "cut short" in recording.warnings[0]


@pytest.mark.parametrize(
    "raw",
    [
        wav_bytes(before=chunk(b"bext", b"odd") + chunk(b"JUNK", bytes(70000))),
        wav_bytes(before=chunk(b"bext", b"odd")[:-1]),
        wav_bytes(after=chunk(b"LIST", b"INFOx")),
        wav_bytes() + chunk(b"LIST", b"INFO") + chunk(b"id3 ", b"x"),
        wav_bytes() + b"TAG" + bytes(125),
        wav_bytes() + b"ID3\3" + bytes(20),
    ],
    ids=["before", "unpadded", "after", "appended", "id3v1", "id3v2"],
)
def test_other_chunks_are_not_samples(tmp_path, raw):
    recording = opened(tmp_path, raw)
    assert (content(recording), recording.warnings) == (SAMPLES, ())


def test_a_size_that_wrapped_at_4_gib_is_unwrapped(tmp_path):
    with open(tmp_path / "a.wav", "wb") as file:
        file.write(wav_bytes())
        file.seek(2**32, 1)
        file.write(chunk(b"LIST", b"INFO"))
    assert open_recording(tmp_path / "a.wav").source.size == 2**32 + len(SAMPLES)


def test_iq_makes_one_complex_channel_of_two(tmp_path):
    layout = opened(tmp_path, wav_bytes(channels=2), iq=True).layout
    assert (layout.format, layout.channels) == (SampleFormat("int", 2, is_complex=True), 1)
    with pytest.raises(InputError, match="two channels, and it has 1"):
        opened(tmp_path, wav_bytes(), iq=True)


def test_the_centre_in_the_header_beats_the_one_in_the_name(tmp_path):
    auxi = chunk(b"auxi", struct.pack("<HH28xI", 2020, 5, 7_100_000))
    name = "SDRSharp_20200501_120000Z_101100kHz_IQ.wav"
    assert opened(tmp_path, wav_bytes(2), name, iq=True).layout.center_hz == 101.1e6
    assert opened(tmp_path, wav_bytes(2, before=auxi), name, iq=True).layout.center_hz == 7.1e6
    assert "--iq" in opened(tmp_path, wav_bytes(2), name).warnings[0]


@pytest.mark.parametrize(
    ("raw", "options", "cause"),
    [
        (wav_bytes(codec=0x55), {}, "MP3"),
        (wav_bytes(channels=0), {}, "inconsistent"),
        (wav_bytes(samples=b"", after=chunk(b"LIST", b"INFO")), {}, "no samples"),
        (wav_bytes(), {"format": "cu8"}, "are i16, not cu8"),
        (b"fLaC\0" + bytes(50), {}, "FLAC"),
        (b"hello", {}, "no WAV header"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_is_refused_by_cause(tmp_path, raw, options, cause):
    with pytest.raises(InputError, match=cause):
        opened(tmp_path, raw, **options)


def test_a_header_cut_anywhere_is_refused(tmp_path):
    for size in range(46):
        with pytest.raises(InputError, match=r"a\.wav"):
            opened(tmp_path, wav_bytes()[:size])
