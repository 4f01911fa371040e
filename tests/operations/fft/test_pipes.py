"""`gpugrid submit fft` on live streams."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from scipy.io import wavfile

from tests.pool import wait_for
from tests.signals import assert_close, noise, spectra

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


@contextlib.contextmanager
def running(*words):
    command = sys.executable, "-m", "gpugrid", "submit", "fft", "--format=cf32", "--size=8"
    with subprocess.Popen([*command, *map(str, words)], bufsize=0, **PIPES) as process:
        try:
            yield process
        finally:
            process.kill()


def read_rows(stream, count):
    data = b""
    while len(data) < 64 * count:
        data += (more := stream.read(64 * count - len(data)))
        assert more
    return np.frombuffer(data, np.complex64).reshape(-1, 8)


def feed_forever(process):
    def feed():
        with contextlib.suppress(BrokenPipeError, ValueError):
            while True:
                process.stdin.write(bytes(2**16))

    threading.Thread(target=feed, daemon=True).start()


def test_rows_come_while_the_pipe_is_open_even_if_it_splits_a_sample(device):
    data, expected = noise(32).tobytes(), spectra(noise(32), 8)
    with running("-", "-o-", "--latency=20ms", "--json", "--device", device) as process:
        process.stdin.write(data[:131])
        assert_close(read_rows(process.stdout, 2), expected[:2])
        process.stdin.write(data[131:] + b"abc")
        assert_close(read_rows(process.stdout, 2), expected[2:])
        rest, said = process.communicate()
    assert (process.returncode, rest) == (0, b"")
    assert b"partial sample" in said
    latency = json.loads(said.splitlines()[-1])["latency"]
    assert 0 < latency["p50_s"] <= latency["p99_s"] <= latency["worst_s"]


@pytest.mark.parametrize(
    ("extra", "warning"), [(-64, b"ended 64 bytes"), (0, None), (1, None), (64, b"goes on past")]
)
def test_a_stream_that_differs_from_its_headers_length_says_so(extra, warning):
    wavfile.write(file := io.BytesIO(), 8000, noise(32).view(np.float32).reshape(-1, 2))
    data = file.getvalue().ljust(size := len(file.getvalue()) + extra, b"\0")[:size]
    with running("-", "-o-", "--device=cpu") as process:
        rows, said = process.communicate(data)
    assert_close(
        np.frombuffer(rows, np.complex64), spectra(noise(32), 8)[: 4 - (extra < 0)].ravel()
    )
    assert warning in said if warning else b"header" not in said


def test_a_slow_reader_holds_the_source_back_and_loses_nothing(tmp_path):
    samples = noise(2**19)
    os.mkfifo(fifo := tmp_path / "radio")
    with running(fifo, "-o-", "--chunk=64KiB", "--device=cpu") as process:
        source = threading.Thread(target=fifo.write_bytes, args=[samples.tobytes()], daemon=True)
        source.start()
        first = read_rows(process.stdout, 1)
        source.join(0.5)
        assert source.is_alive()
        rest, said = process.communicate()
    assert_close(np.append(first, np.frombuffer(rest, np.complex64)), spectra(samples, 8).ravel())
    assert b"back-pressure" in said
    assert b"latency: p50" in said


def test_a_reader_that_leaves_ends_an_endless_job_quietly():
    with running("-", "-o-", "--device=cpu") as process:
        feed_forever(process)
        read_rows(process.stdout, 1)
        process.stdout.close()
        assert process.wait() == 0
        assert b"Traceback" not in process.stderr.read()


def test_ctrl_c_keeps_what_a_stream_gave_under_another_name(tmp_path):
    with running("-", "-o", tmp_path / "out.npy", "--device=cpu") as process:
        for rows, seed in ((8, 0), (16, 1)):
            process.stdin.write(noise(64, seed=seed).tobytes())
            part, size = tmp_path / "out.npy.gpugrid-part", 128 + 64 * rows
            wait_for(lambda part=part, size=size: part.exists() and part.stat().st_size == size)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert os.listdir(tmp_path) == ["out.interrupted.npy"]
    assert_close(np.load(tmp_path / "out.interrupted.npy")[:8], spectra(noise(64), 8))
