"""The CUDA back end, and the one place that imports CuPy."""

import contextlib
import ctypes
import functools
import os
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpugrid.data.buffers import Bytes, address
from gpugrid.errors import JobError
from gpugrid.pipeline.driver import LIBRARY, Driver
from gpugrid.protocol.messages import Backend

_compiling = threading.Lock()
# The driver's errors that leave a context unusable: ECC, illegal access, time-out, assert, ...
_FATAL = (214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911)


class NoGpu(JobError):
    """CUDA cannot be used in this process."""


def driver_major() -> int | None:
    """The newest CUDA release that the driver supports, or None without a driver."""
    try:
        driver = ctypes.CDLL(LIBRARY)
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


@functools.cache
def load_cupy() -> Any:
    """Import CuPy. This makes no CUDA context."""
    if "CUPY_CACHE_DIR" not in os.environ and not os.access(os.path.expanduser("~"), os.W_OK):
        # The import fails without a folder for compiled kernels.
        os.environ["CUPY_CACHE_DIR"] = tempfile.mkdtemp(prefix="gpugrid-kernels-")
    try:
        import cupy
    except ImportError as error:
        if (major := driver_major()) is None:
            raise NoGpu("no NVIDIA driver is installed") from error
        extra = "[cuda13] extra, or [cuda12] before Turing" if major >= 13 else "[cuda12] extra"
        raise NoGpu(f"CuPy does not load; install gpugrid with its {extra}") from error
    return cupy


def best_backend() -> Backend:
    with contextlib.suppress(RuntimeError):
        if driver_major() and load_cupy().cuda.runtime.getDeviceCount():
            return "cuda"
    return "cpu"


def fault() -> str | None:
    """The error, such as an illegal access, after which this process cannot use the GPU again.

    This makes no CUDA context, and waits for no kernel.
    """
    try:
        driver = ctypes.CDLL(LIBRARY, mode=getattr(os, "RTLD_NOLOAD", 0))
    except OSError:
        return None
    flags, active, context = ctypes.c_uint(), ctypes.c_int(), ctypes.c_void_p()
    status = driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
    if active.value and not (status := driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)):
        if not (status := driver.cuCtxPushCurrent_v2(context)):
            status = driver.cuStreamQuery(None)
            driver.cuCtxPopCurrent_v2(ctypes.byref(context))
        driver.cuDevicePrimaryCtxRelease_v2(0)
    if status not in _FATAL:
        return None
    text = ctypes.c_char_p()
    driver.cuGetErrorString(status, ctypes.byref(text))
    return f"CUDA error {status}, {(text.value or b'unknown').decode()}"


@functools.cache
def hush_destructors() -> None:
    """Silence the traceback that each of CuPy's objects prints when it is freed after a fault."""
    report, show = sys.unraisablehook, sys.excepthook

    def report_others(event: Any) -> None:
        if not event.exc_type.__module__.startswith("cupy"):
            report(event)

    # Cython also shows them as uncaught, with a traceback that starts in CuPy, not in a script.
    def show_others(kind: Any, error: Any, frames: Any) -> None:
        place = frames.tb_frame.f_code.co_filename if frames else "cupy"
        if not (kind.__module__.startswith("cupy") and place.startswith("cupy")):
            show(kind, error, frames)

    sys.unraisablehook, sys.excepthook = report_others, show_others


@functools.cache
def _driver() -> Driver:
    return Driver(load_cupy().cuda.driver.CUDADriverError)


class Kernel:
    """A compiled kernel, called like a one-dimensional RawKernel on this thread's stream.

    An argument is a device array, a NumPy scalar or record, or an int, which is 64 bits wide.
    """

    def __init__(self, raw: Any) -> None:
        self._raw, self._function = raw, raw.kernel
        self._current_stream = load_cupy().cuda.get_current_stream

    @property
    def shared_bytes(self) -> int:
        return int(self._raw.shared_size_bytes)

    def __call__(self, grid: tuple[int], block: tuple[int], arguments: Sequence[Any]) -> None:
        packed, stream = [_pack(argument) for argument in arguments], self._current_stream().ptr
        _driver().launch(self._function.ptr, max(1, *grid), *block, stream, packed)


def _pack(argument: Any) -> bytes:
    if isinstance(argument, np.generic | np.ndarray):
        return argument.tobytes()
    if isinstance(argument, int):
        return struct.pack("q", argument)
    return struct.pack("Q", argument.data.ptr)


def kernel(
    source: Path | tuple[Path, ...], name: str, defines: Mapping[str, object] | None = None
) -> Kernel:
    """The kernel `name` from .cu files, compiled once for each set of macros."""
    header = "".join(f"#define {key} {value}\n" for key, value in (defines or {}).items())
    with _compiling:
        return Kernel(_module(source, header).get_function(name))


@functools.lru_cache(maxsize=64)
def _module(source: Path | tuple[Path, ...], header: str) -> Any:
    paths = source if isinstance(source, tuple) else (source,)
    code = header + "".join(path.read_text(encoding="utf-8") for path in paths)
    return load_cupy().RawModule(code=code, options=("--std=c++17",))


class CudaEvent:
    """An Event on the GPU."""

    def __init__(self, cuda: Any, stream: Any) -> None:
        self._elapsed_ms = cuda.get_elapsed_time
        self.event = cuda.Event(block=True)
        self.event.record(stream)

    def wait(self) -> None:
        self.event.synchronize()

    def seconds_since(self, earlier: "CudaEvent") -> float:
        return float(self._elapsed_ms(earlier.event, self.event)) / 1e3


class CudaStream:
    """A Stream on the GPU, not ordered against CUDA's default stream."""

    def __init__(self, cupy: Any, stream: Any = None) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True) if stream is None else stream
        self._cuda, self._runtime = cupy.cuda, cupy.cuda.runtime
        self.handle: int = self.stream.ptr
        self._driver = _driver()

    def use(self) -> None:
        self._runtime.setDevice(0)  # gives this thread the context, which the driver's calls need
        self.stream.use()

    def using(self) -> contextlib.AbstractContextManager[object]:
        block: contextlib.AbstractContextManager[object] = self.stream
        return block

    def mark(self) -> CudaEvent:
        return CudaEvent(self._cuda, self.stream)

    def follow(self, event: CudaEvent) -> None:
        self.stream.wait_event(event.event)

    def upload(self, target: Any, host: Bytes, start: int = 0) -> None:
        self._driver.upload(target.data.ptr + start, address(host), host.size, self.handle)

    def download(self, host: Bytes, array: Any, start: int = 0) -> None:
        self._driver.download(address(host), array.data.ptr + start, host.size, self.handle)

    def record(self, queue: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """What `queue` returns, and a function that queues the same kernels on the same arrays."""
        # In a pool of its own, so that no one else is given the arrays that `queue` drops.
        pool = self._cuda.MemoryPool()
        with self._cuda.using_allocator(pool.malloc):
            queue()  # this makes the plans and buffers, which a capture cannot
            self.wait()
            self.stream.begin_capture()
            try:
                value = queue()
            finally:
                graph = self.stream.end_capture()
        return value, functools.partial(self._replay, graph, pool)

    def _replay(self, graph: Any, pool: object) -> None:
        self._driver.launch_graph(graph.graphExec, self.handle)

    def has_drained(self) -> bool:
        return self._driver.has_drained(self.handle)

    def wait(self) -> None:
        if not self.has_drained():
            self.stream.synchronize()


class CudaDevice:
    """CUDA's device 0. CUDA_VISIBLE_DEVICES says which GPU that is."""

    backend: Backend = "cuda"
    is_host = False

    def __init__(self, vram_bytes: int | None = None) -> None:
        if driver_major() is None:
            raise NoGpu("no NVIDIA driver is installed")
        self.xp = load_cupy()
        runtime = self.xp.cuda.runtime
        try:
            free_bytes, self._total_bytes = runtime.memGetInfo()
            self._properties = runtime.getDeviceProperties(0)
        except runtime.CUDARuntimeError as error:
            raise NoGpu(f"CUDA does not start ({error}); see `gpugrid doctor`") from error
        self.model: str = self._properties["name"].decode()
        self._pool = self.xp.get_default_memory_pool()
        if vram_bytes:
            self._pool.set_limit(size=vram_bytes)
        self.memory_bytes: int = int(0.8 * min(free_bytes, vram_bytes or free_bytes))

    def facts(self) -> dict[str, Any]:
        capability = self._properties["major"] + self._properties["minor"] / 10
        return {"vram_bytes": self._total_bytes, "compute_capability": capability}

    def stream(self) -> CudaStream:
        return CudaStream(self.xp)

    def pinned(self, size: int) -> Bytes:
        # Not from CuPy's pinned pool, which rounds up to a power of two and never lets go.
        memory = self.xp.cuda.PinnedMemoryPointer(self.xp.cuda.PinnedMemory(size), 0)
        return np.frombuffer(memory, np.uint8, size)

    def is_pinned(self, host: Bytes) -> bool:
        runtime = self.xp.cuda.runtime
        with contextlib.suppress(runtime.CUDARuntimeError):
            return bool(runtime.pointerGetAttributes(address(host)).type == runtime.memoryTypeHost)
        return False

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def copy_calls(self) -> tuple[int, ...]:
        return _driver().copy_calls

    def trim(self, keep_bytes: int) -> None:
        if self._pool.free_bytes() > keep_bytes and not fault():
            self._pool.free_all_blocks()

    def forget_plans(self, keep_bytes: int) -> None:
        if "cupy.cuda.cufft" in sys.modules:  # or there are none, and loading it is slow
            plans = self.xp.fft.config.get_plan_cache()
            if plans.get_curr_memsize() >= keep_bytes:
                plans.clear()

    def default_stream(self) -> CudaStream:
        return CudaStream(self.xp, self.xp.cuda.Stream.null)

    def fault(self) -> str | None:
        return fault()
