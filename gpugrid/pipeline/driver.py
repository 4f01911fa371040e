"""The driver calls that only queue work, made without letting go of the GIL.

Each takes a few microseconds. CuPy releases the GIL around them, and with sixteen lanes waiting
for it, every release wakes a thread and costs many times the call itself.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_char_p, c_size_t, c_uint, c_void_p
from typing import Any

LIBRARY = "libcuda.so.1"


class Driver:
    """The CUDA driver, for a thread that has a context. Streams and memory are addresses."""

    def __init__(self, error: type[Exception]) -> None:
        self._error = error
        library = ctypes.PyDLL(LIBRARY)
        copy = ctypes.PYFUNCTYPE(ctypes.c_int, c_void_p, c_void_p, c_size_t, c_void_p)
        names = "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"
        self.copy_calls = tuple(ctypes.cast(library[name], c_void_p).value or 0 for name in names)
        self.upload = functools.partial(self._call, copy(self.copy_calls[0]))
        self.download = functools.partial(self._call, copy(self.copy_calls[1]))
        launch_graph = ctypes.PYFUNCTYPE(ctypes.c_int, c_void_p, c_void_p)
        self.launch_graph = functools.partial(self._call, launch_graph(("cuGraphLaunch", library)))
        self._launch = library.cuLaunchKernel
        self._launch.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]
        self._query = ctypes.PYFUNCTYPE(ctypes.c_int, c_void_p)(("cuStreamQuery", library))

    def has_drained(self, stream: int) -> bool:
        """False also on an error, which a wait then raises."""
        return bool(self._query(stream) == 0)

    def launch(
        self, function: int, blocks: int, threads: int, stream: int, arguments: Sequence[bytes]
    ) -> None:
        pointers = (c_char_p * len(arguments))(*arguments)
        self._call(self._launch, function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, None)

    def _call(self, function: Any, *arguments: object) -> None:
        if status := function(*arguments):
            raise self._error(status)
