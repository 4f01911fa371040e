"""Measures a device, and checks its answers."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.buffers import Memory
from gpugrid.errors import JobError
from gpugrid.operations.correlate.channel import ChannelSamples
from gpugrid.operations.correlate.scorer import Work
from gpugrid.operations.correlate.spec import Scoring
from gpugrid.operations.correlate.task import PeaksTask
from gpugrid.operations.correlate.templates import TemplateGroup
from gpugrid.operations.fft.spec import Spec
from gpugrid.operations.fft.task import FftTask
from gpugrid.pipeline.engine import Engine
from gpugrid.pipeline.lane import Lane
from gpugrid.protocol.messages import Scores
from gpugrid.runtime.context import Context
from gpugrid.samples import SampleFormat
from gpugrid.units import MIB

_FFT_SIZE, _TEMPLATE_SAMPLES = 1024, 4096


def measure(engine: Engine) -> Scores:
    """Takes about a second. Raises JobError if the device computes a wrong answer."""
    upload, download, duplex = copy_rates(engine)
    return Scores(
        upload_gbps=upload,
        download_gbps=download,
        duplex_gbps=duplex,
        memory_gbps=engine.submit(_memory_rate).result(),
        fft_gbps=_fft_rate(engine),
        single_gflops=engine.submit(lambda lane: _matrix_rate(lane, np.float32)).result(),
        double_gflops=engine.submit(lambda lane: _matrix_rate(lane, np.float64)).result(),
        correlate_gsps=_correlate_rate(engine),
    )


def copy_rates(engine: Engine) -> tuple[float, float, float]:
    """GB/s for pinned uploads, for downloads, and for each while both run."""
    return engine.submit(_copy_rates).result()


def _copy_rates(lane: Lane) -> tuple[float, float, float]:
    device, size = lane.device, (4 if lane.device.is_host else 32) * MIB
    sent, received = device.pinned(size), device.pinned(size)
    sent[:] = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)
    first, second = lane.xp.empty(size, np.uint8), lane.xp.empty(size, np.uint8)
    other = device.stream()

    def copy(up: bool, down: bool) -> None:
        for _ in range(4):
            if up:
                lane.stream.upload(second if down else first, sent)
            if down:
                other.download(received, first)
        lane.wait()
        other.wait()

    upload = 4 * size / _best_seconds(lambda: copy(True, False)) / 1e9
    download = 4 * size / _best_seconds(lambda: copy(False, True)) / 1e9
    duplex = 4 * size / _best_seconds(lambda: copy(True, True)) / 1e9
    _check("copy", np.array_equal(sent, received))
    return upload, download, duplex


def _memory_rate(lane: Lane) -> float:
    size = min((16 if lane.device.is_host else 256) * MIB, lane.device.memory_bytes // 4)
    first, second = lane.xp.empty(size, np.uint8), lane.xp.empty(size, np.uint8)
    first.fill(0xA5)

    def copy() -> None:
        second[...] = first
        lane.wait()

    seconds = _best_seconds(copy)
    _check("memory", bool((lane.fetch(second[-MIB:]) == 0xA5).all()))
    return 2 * size / seconds / 1e9


def _fft_rate(engine: Engine) -> float:
    spec = Spec(_FFT_SIZE, _FFT_SIZE, SampleFormat("float", 4, is_complex=True))
    noise = np.random.default_rng(1).standard_normal((128, 2 * _FFT_SIZE), np.float32)
    block = noise.view(np.complex64)
    samples = np.tile(block, (8 if engine.device.is_host else 128, 1, 1))
    spectra = np.zeros_like(samples)
    frames = samples.size // _FFT_SIZE
    chunk_frames = spec.chunk_frames(4 * MIB)
    task = FftTask(
        spec, Memory(samples), 0, samples.nbytes, 0, frames, chunk_frames, Memory(spectra), frames
    )
    seconds = _best_seconds(lambda: task(Context(engine)))
    expected = np.fft.fft(block.astype(np.complex128))
    _check("FFT", _is_close(spectra[0], expected, 1e-5) and (spectra == spectra[0]).all())
    return samples.nbytes / seconds / 1e9


def _correlate_rate(engine: Engine) -> float:
    count, samples = (32, engine.lanes * 98304) if engine.device.is_host else (512, 3 * MIB)
    noise = np.random.default_rng(4).standard_normal(2 * samples, np.float32).view(np.complex64)
    starts, numbers = np.arange(count) * 2003, np.arange(count)
    bank = noise[starts[:, None] + np.arange(_TEMPLATE_SAMPLES)]
    bank[4:] = bank[4:, ::-1]  # so that only the first four match
    lengths = np.full(count, _TEMPLATE_SAMPLES)
    group = TemplateGroup(Memory(bank), 0, bank.dtype.str, _TEMPLATE_SAMPLES, numbers, lengths)
    channel = ChannelSamples(Memory(noise), SampleFormat("float", 4, is_complex=True), 0, samples)
    work = Work(channel, "calibration", (group,), Scoring("template", is_complex=True), 0, samples)
    task, found = PeaksTask(work, 45.0, lengths, MIB), []
    seconds = _best_seconds(lambda: found.append(task(Context(engine))))
    _check(
        "correlation", all(e is not None and list(e["offset"]) == list(starts[:4]) for e in found)
    )
    return count * samples / seconds / 1e9


def _matrix_rate(lane: Lane, dtype: type[np.floating[Any]]) -> float:
    n = 384 if lane.device.is_host else 2048
    host = np.random.default_rng(2).standard_normal((n, n)).astype(dtype)
    matrix = lane.upload(Memory(host), 0, host.nbytes).view(dtype).reshape(n, n)
    product = lane.xp.empty_like(matrix)

    def multiply() -> None:
        lane.xp.matmul(matrix, matrix, out=product)
        lane.wait()

    seconds = _best_seconds(multiply)
    # Multiplying both sides by a random vector checks every element in n² steps.
    probe = np.random.default_rng(3).standard_normal(n)
    limit = 1e-4 if dtype is np.float32 else 1e-12
    _check("matrix", _is_close(lane.fetch(product) @ probe, host @ (host @ probe), limit))
    return 2 * n**3 / seconds / 1e9


def _best_seconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(4):  # the first one warms up
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def _is_close(actual: NDArray[Any], expected: NDArray[Any], limit: float) -> bool:
    return bool(np.linalg.norm(actual - expected) <= limit * np.linalg.norm(expected))


def _check(what: str, passed: bool) -> None:
    if not passed:
        raise JobError(
            f"wrong answers in the {what} check; look at the card's cooling and overclocking,"
            " then run `gpugrid calibrate`"
        )
