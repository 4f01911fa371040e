"""A caller's iterable of arrays, as a stream."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.buffers import as_bytes
from gpugrid.errors import InputError
from gpugrid.operations.common.intake import StreamBuffer
from gpugrid.operations.common.reading import open_input, say_warnings
from gpugrid.operations.fft.options import FftOptions
from gpugrid.options import whole
from gpugrid.readers.arrays import is_transposed, on_host
from gpugrid.readers.recording import Layout


class ArrayStream:
    """Arrays that are one run of samples. `layout` is the first one's, or None if there is none."""

    name = "the stream"

    def __init__(self, chunks: Iterable[Any], options: FftOptions) -> None:
        axis = options["axis"]
        self._arrays: Iterator[NDArray[Any]] = (
            array.T if is_transposed(array.shape, axis) else array
            for array in map(_as_array, chunks)
            if array.size
        )
        self._first = next(self._arrays, None)
        self.layout: Layout | None = None
        if (first := self._first) is not None:
            # Bytes may split a sample, so ask about a longer array of the same kind.
            like = np.zeros((32 if first.ndim == 1 else 1, *first.shape[1:]), first.dtype)
            if axis is not None:
                whole("axis", axis, -first.ndim, first.ndim - 1)
                options = options | {"axis": 0}
            recording = open_input(like, options)
            say_warnings(recording.warnings)
            self.layout = recording.layout

    def fill(self, buffer: StreamBuffer) -> None:
        first, self._first = self._first, None
        assert first is not None
        dtype, row_shape = first.dtype, first.shape[1:]
        for index, array in enumerate(itertools.chain([first], self._arrays)):
            if (array.dtype, array.shape[1:]) != (dtype, row_shape):
                raise InputError(
                    f"array {index} of the stream is {array.dtype} {array.shape}, unlike the"
                    f" first, {dtype} {first.shape}; give them one type and row length"
                )
            # Copied before the next is asked for, so the caller may reuse its buffer.
            buffer.put(as_bytes(np.ascontiguousarray(array)), mark=True)


def _as_array(chunk: Any) -> NDArray[Any]:
    if isinstance(chunk, bytes | bytearray | memoryview):
        return np.frombuffer(chunk, np.uint8)
    array = np.asarray(on_host(chunk))
    if not array.ndim:
        raise InputError("the stream yields single values; yield arrays, or call fft() instead")
    return array
