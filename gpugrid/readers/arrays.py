"""Arrays of any library as arrays on the host, and the layout of an array's samples."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gpugrid.errors import InputError
from gpugrid.readers.formats import format_of_dtype
from gpugrid.readers.recording import Layout


def on_host(array: Any) -> Any:
    """A NumPy array; or the array itself if it comes in chunks, as in Dask, Zarr and HDF5."""
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        raise InputError("the array has masked samples; pass array.filled(numpy.nan) or filled(0)")
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    if hasattr(array, "resolve_conj"):  # PyTorch, whose tensors may hold gradients or be lazy
        tensor = array.detach().cpu().resolve_conj().resolve_neg()
        return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()
    if getattr(array, "chunks", ()) != () and hasattr(array, "shape"):
        if any(math.isnan(side) for side in array.shape):
            raise InputError("the array's length is unknown; call its compute_chunk_sizes() first")
        return array
    if hasattr(array, "__cuda_array_interface__"):
        from gpugrid.pipeline.cuda import load_cupy

        return load_cupy().asarray(array).get()
    if hasattr(array, "__dlpack__") and not hasattr(array, "__array__"):
        is_here = array.__dlpack_device__()[0] == 1
        return np.from_dlpack(array) if is_here else np.from_dlpack(array, device="cpu")
    try:
        return np.asarray(array)
    except ValueError:
        raise InputError("the rows differ in length; pass a 1-D or 2-D array") from None


def layout_of(shape: tuple[int, ...], dtype: np.dtype[Any], axis: int | None) -> Layout:
    """A 2-D array is a list of frames, or of channels if `axis` names its time axis."""
    format = format_of_dtype(dtype)
    if len(shape) not in (1, 2):
        raise InputError(f"an array of shape {shape} is not a recording; reshape it to 1-D or 2-D")
    if axis is None:
        return Layout(format, row_length=shape[1] if len(shape) == 2 else None)
    if axis not in range(-len(shape), len(shape)):
        raise InputError(f"--axis is {axis!r}, but the shape is {shape}; name the time axis")
    if len(shape) == 1:
        return Layout(format)
    return Layout(format, max(1, shape[1 - axis % 2]), time_axis=int(axis) % 2)


def is_transposed(shape: tuple[int, ...], axis: int | None) -> bool:
    """Whether each row is a channel, so that interleaving them takes the transpose."""
    return len(shape) == 2 and axis in (1, -1)


def as_numbers(layout: Layout) -> Layout:
    """The same samples, with integers not scaled to ±1."""
    is_integer = layout.format.kind in ("int", "uint")
    return replace(layout, format=replace(layout.format, is_scaled=False)) if is_integer else layout
