"""`gpugrid bench kernels`: the fused small transform against cuFFT with separate passes."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gpugrid.bench.report import Figure, check_close, gbps
from gpugrid.data.buffers import Memory
from gpugrid.operations.fft.cuda import CudaKernels, is_fused
from gpugrid.operations.fft.spec import Spec
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.pipeline.lane import Lane
from gpugrid.readers.formats import parse_format

_SAMPLES = 2**24
_REPEATS = 10


def run(sizes: list[int]) -> Iterator[Figure]:
    with Engine(EngineOptions("cuda")) as engine:
        for name, window, power in (
            ("cf32", None, False),
            ("ci16", "hann", True),
            ("f64", None, True),
        ):
            for size in sizes:
                spec = Spec(size, size, parse_format(name), window=window, power=power)
                fused, passes = engine.submit(partial(_rates, spec)).result()
                case = f"{name}, {size} points" + ", Hann" * bool(window) + ", power" * power
                case += " (used)" if is_fused(spec) else ""
                yield Figure(case, fused, "GB/s", "cuFFT and passes", passes)


def _rates(spec: Spec, lane: Lane) -> tuple[float, float]:
    """With the input already on the device."""
    frames = 1 << (_SAMPLES // spec.size).bit_length() - 1
    stored = spec.format
    count = frames * spec.size * stored.sample_bytes // stored.width
    noise = np.resize(np.random.default_rng(0).normal(0, 1000, 100003), count)
    host = noise.astype(f"{stored.kind[0]}{stored.width}")
    rates, results = [], []
    for fused in (True, False):
        kernels, raw = CudaKernels(spec, lane, fused), lane.upload(Memory(host), 0, host.nbytes)
        transform = partial(kernels.transform, lane, raw, host.nbytes, frames)
        results.append(lane.fetch(transform()[0][0, :4096]))

        def repeat(transform: Callable[[], object] = transform) -> None:
            for _ in range(_REPEATS):
                transform()
            lane.wait()

        rates.append(gbps(_REPEATS * host.nbytes, repeat))
    check_close("the fused kernel", *results)
    return rates[0], rates[1]
