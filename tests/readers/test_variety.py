"""Files as recorders really write them, and arrays of other libraries, give the right values."""

import os
import struct
import threading

import numpy as np
import pytest
import scipy.io
import soundfile

from gpugrid.errors import InputError, JobError
from gpugrid.operations.common.decoding import decode
from gpugrid.readers.opening import open_recording
from tests.readers.helpers import chunk, content, wav_bytes

TONE = 0.5 * np.cos(2 * np.pi * 8 * np.arange(512) / 512)


def values(recording):
    samples = decode(np.frombuffer(content(recording), np.uint8), recording.layout.format)
    return samples.reshape(-1, recording.layout.channels).T.squeeze()


def opened(tmp_path, name, raw, **options):
    (tmp_path / name).write_bytes(raw)
    return open_recording(tmp_path / name, **options)


def riff(fmt, *chunks):
    return chunk(b"RIFF", b"WAVE" + chunk(b"fmt ", fmt) + b"".join(chunks))


def pcm(channels, width, bits, valid=None, byte_rate=None):
    stride = channels * width
    fields = channels, 12000, byte_rate or 12000 * stride, stride, bits
    if valid is None:
        return struct.pack("<HHIIHH", 1, *fields)
    return struct.pack("<HHIIHHHHIH14x", 0xFFFE, *fields, 22, valid, 0, 1)


IQ = np.random.default_rng(0).integers(-9999, 9999, (40, 1024), "<i2")
KIWI = riff(pcm(2, 2, 16), *(chunk(b"kiwi", bytes(10)) + chunk(b"data", r.tobytes()) for r in IQ))


def test_a_kiwisdr_file_is_all_of_its_data_chunks(tmp_path):
    recording = opened(tmp_path, "20240101T120000Z_14100000_lab_iq.wav", KIWI, iq=True)
    assert (recording.samples, recording.layout.center_hz) == (40 * 512, 14.1e6)
    assert (content(recording), recording.warnings) == (IQ.tobytes(), ())
    assert "--iq" in opened(tmp_path, "a.wav", KIWI).warnings[0]
    cut = opened(tmp_path, "a.wav", KIWI[:-1000], iq=True)
    assert content(cut) == IQ.tobytes()[:-1000]
    assert "cut short" in cut.warnings[0]


@pytest.mark.parametrize(
    "raw", [KIWI, riff(pcm(2, 2, 16), *(chunk(b"data", row.tobytes()) for row in IQ))], ids=[0, 1]
)
def test_piped_data_chunks_are_joined(tmp_path, raw):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(raw,)).start()
    with open_recording(pipe, iq=True).stream as stream:
        assert stream.read() == IQ.tobytes()


@pytest.mark.parametrize(
    ("fmt", "stored"),
    [
        (pcm(1, 4, 24), (TONE * 2**23).astype("<i4")),
        (pcm(1, 4, 24), (TONE * 2**23).astype("<i4") & 0xFFFFFF),
        (pcm(1, 4, 24), (TONE * 2**23).astype("<i4") << 8),
        (pcm(1, 4, 32, valid=24), (TONE * 2**23).astype("<i4") << 8),
        (pcm(1, 4, 32, valid=24), (TONE * 2**23).astype("<i4")),
        (pcm(1, 4, 20), (TONE * 2**19).astype("<i4")),
    ],
    ids=["alsa", "unextended", "top", "extensible", "extensible low", "20 bits"],
)
def test_fewer_bits_than_bytes_are_found_at_either_end(tmp_path, grid, fmt, stored):
    silence = bytes(4 * 512 * 30)
    (tmp_path / "a.wav").write_bytes(riff(fmt, chunk(b"data", silence + stored.tobytes() * 4)))
    assert abs(grid.fft(tmp_path / "a.wav", size=512)[-1, 8]) == pytest.approx(128, rel=1e-4)


def test_header_fields_that_disagree_are_named(tmp_path):
    full = chunk(b"data", (TONE * 2**31 + 77).astype("<i4").tobytes())
    for fmt, cause in [
        (pcm(1, 4, 24), "declares 24 bits"),
        (pcm(1, 2, 16, valid=24), "24 valid bits"),
        (pcm(1, 2, 16, valid=16)[:20], "cut short"),
    ]:
        with pytest.raises(InputError, match=cause):
            opened(tmp_path, "a.wav", riff(fmt, full))
    [warning] = opened(tmp_path, "a.wav", riff(pcm(1, 4, 32, byte_rate=96000), full)).warnings
    assert "byte rate" in warning


@pytest.mark.parametrize(
    ("name", "rate_hz", "center_hz"),
    [
        ("x_1024000SPS_137900000Hz.s16", 1024000, 137.9e6),
        ("2023-08-05_08-02-00_16000000SPS_2274000000Hz.f32", 16e6, 2274e6),
        ("2023-08-05_08-02-00-534_6000000SPS_1701300000Hz.cs8", 6e6, 1701.3e6),
        ("sigdigger_20220308_165547Z_2560000_433500000_float32_iq.raw", 2.56e6, 433.5e6),
        ("RTL-SDR-20240101_120000-433_920MHz-2_400MSps.complex16u", 2.4e6, 433.92e6),
        ("BBD_433.92MHz_500kSps.C16", 5e5, 433.92e6),
    ],
)
def test_recorders_names_give_iq_at_their_centre(tmp_path, name, rate_hz, center_hz):
    recording = opened(tmp_path, name, IQ.tobytes())
    layout = recording.layout
    assert (layout.format.is_complex, layout.rate_hz, layout.center_hz) == (
        True,
        rate_hz,
        center_hz,
    )
    assert not recording.warnings


@pytest.mark.parametrize(
    "name",
    [
        "HDSDR_20200101_120000Z_7100kHz_RF.wav",
        "SDRuno_20200904_204456Z_7100kHz.wav",
        "07-Aug-2023 181711.798 7.100MHz.wav",
        "baseband_7100000Hz_12-00-00_01-01-2024.wav",
        "x_8000SPS_7100000Hz.wav",
        "scan_7.1MHz_2Msps.s16",
    ],
)
def test_real_pairs_that_may_be_iq_get_a_warning(tmp_path, name):
    raw = wav_bytes(2) if name.endswith("wav") else IQ.tobytes()
    assert "--iq" in opened(tmp_path, name, raw).warnings[0]
    assert opened(tmp_path, name, raw, iq=True).layout.center_hz == 7.1e6


@pytest.mark.parametrize("name", ["tone_440Hz.wav", "audio_145500000Hz_12-00-00.wav", "unique.wav"])
def test_stereo_audio_gets_none(tmp_path, name):
    assert not opened(tmp_path, name, wav_bytes(2)).warnings


def test_other_formats_are_named_with_a_way_to_load_them(tmp_path):
    np.savetxt(tmp_path / "a.csv", TONE, header="volts")
    (tmp_path / "wide.csv").write_text("time;volts\r\n0,0;1,5\r\n", "utf-16")
    scipy.io.savemat(tmp_path / "a.mat", {"x": TONE})
    soundfile.write(tmp_path / "a.mp3", TONE, 8000)
    soundfile.write(tmp_path / "a.aiff", TONE, 8000)
    (tmp_path / "a.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99))
    for name, advice in {
        "a.csv": "CSV.*loadtxt",
        "wide.csv": "CSV.*read_csv",
        "a.mat": "MAT.*loadmat",
        "a.mp3": "MP3.*ffmpeg",
        "a.aiff": "AIFF.*ffmpeg",
        "a.h5": "HDF5.*h5py",
    }.items():
        for format in (None, "f32"):
            with pytest.raises(InputError, match=advice):
                open_recording(tmp_path / name, format=format)
    (tmp_path / "a.csv").rename(tmp_path / "a.dat")
    with pytest.raises(InputError, match="CSV"):
        open_recording(tmp_path / "a.dat")
    assert "CSV" in open_recording(tmp_path / "a.dat", format="u8").warnings[0]


@pytest.mark.parametrize("subtype", ["PCM_S8", "PCM_16", "PCM_24"])
def test_flac_is_read_at_any_offset(tmp_path, subtype):
    path = tmp_path / "a.flac"
    soundfile.write(path, np.random.default_rng(1).uniform(-1, 1, (20000, 2)), 44100, subtype)
    recording = open_recording(path)
    assert recording.layout.rate_hz == 44100
    np.testing.assert_array_equal(values(recording), soundfile.read(path)[0].T)
    assert recording.source.read(33333, 1001).tobytes() == content(recording)[33333:34334]
    with pytest.raises(InputError, match="damaged or unfinished"):
        opened(tmp_path, "cut.flac", path.read_bytes()[:-9000])


def test_lists_and_wide_integers_are_numbers(grid):
    for numbers in [1, 2, 3, 4], np.arange(1, 5), range(1, 5), list(np.arange(1, 5, dtype="i2")):
        assert grid.fft(numbers, size=4)[0, 0] == 10
    assert grid.fft(np.array([2**40 + 1, 0], "u8"), size=2)[0, 0] == 2**40 + 1


def test_narrow_integers_are_scaled_with_a_note_unless_told():
    counts = np.array([16384, -32768], "i2")
    assert "--integers numbers" in open_recording(counts).warnings[0]
    for integers, expected in ("samples", [0.5, -1]), ("numbers", counts):
        recording = open_recording(counts, integers=integers)
        assert (list(values(recording)), recording.warnings) == (list(expected), ())


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_the_time_axis_makes_channels(tmp_path, order, axis):
    channels = np.random.default_rng(2).standard_normal((3, 100))
    array = np.array(channels if axis else channels.T, order=order)
    np.save(tmp_path / "a.npy", array)
    for given in array, tmp_path / "a.npy":
        np.testing.assert_array_equal(values(open_recording(given, axis=axis)), channels)


def test_tensors_and_other_dlpack_arrays_are_read():
    torch = pytest.importorskip("torch")

    class Bare:
        __dlpack__, __dlpack_device__ = TONE.__dlpack__, TONE.__dlpack_device__

    for array in torch.tensor(TONE, requires_grad=True), torch.tensor(TONE + 0j).conj(), Bare():
        np.testing.assert_array_equal(values(open_recording(array)), TONE)


@pytest.mark.gpu
def test_arrays_on_a_gpu_are_read():
    import cupy
    import torch

    on_gpu = cupy.asarray(TONE)

    class Bare:
        __cuda_array_interface__ = on_gpu.__cuda_array_interface__

    for array in on_gpu, torch.tensor(TONE, device="cuda"), Bare():
        np.testing.assert_array_equal(values(open_recording(array)), TONE)


def test_a_flac_file_that_is_replaced_is_not_read_on(tmp_path):
    soundfile.write(tmp_path / "a.flac", TONE, 8000)
    soundfile.write(tmp_path / "b.flac", -TONE, 8000)
    recording = open_recording(tmp_path / "a.flac")
    os.replace(tmp_path / "b.flac", tmp_path / "a.flac")
    with pytest.raises(JobError, match="changed during the job"):
        recording.source.read(0, 8)


@pytest.mark.parametrize("bits", [8, 16, 24])
def test_flac_gives_its_own_integers_as_numbers(tmp_path, bits):
    numbers = np.array([1, -1, 2 ** (bits - 1) - 1, -(2 ** (bits - 1))], "i4")
    subtype = "PCM_S8" if bits == 8 else f"PCM_{bits}"
    soundfile.write(tmp_path / "a.flac", numbers << (32 - bits), 8000, subtype)
    assert list(values(open_recording(tmp_path / "a.flac", integers="numbers"))) == list(numbers)
