"""The arrays of other libraries: PyTorch's tensors, and whatever else lies on a GPU."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpugrid.operations.map.array_tree import Taken
from gpugrid.pipeline.cuda import load_cupy

_DLPACK_GPUS = (2, 13)  # kDLCUDA and kDLCUDAManaged


def is_tensor(value: Any) -> bool:
    """Whether it is a plain, dense tensor or parameter of PyTorch."""
    torch = sys.modules.get("torch")
    if not (torch and type(value).__name__ in ("Tensor", "Parameter")):
        return False
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return is_plain and not (value.is_quantized or value.is_nested or value.is_meta or vars(value))


def own_copy(tensor: Any) -> Any:
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return copy if type(copy) is type(tensor) else type(tensor)(copy, tensor.requires_grad)


def is_on_gpu(value: Any) -> bool:
    kind = type(value)
    if hasattr(kind, "__dlpack_device__"):
        return not getattr(value, "is_meta", False) and value.__dlpack_device__()[0] in _DLPACK_GPUS
    return hasattr(kind, "__cuda_array_interface__") or _is_sparse_on_gpu(value)


def take_from_gpu(value: Any) -> Taken | None:
    """A dense device array as CuPy's, after the work that its library has queued for it."""
    cupy = load_cupy()
    if is_tensor(value):
        return Taken(cupy.from_dlpack(_bytes_of(value)), _restorer(value, on_gpu=False))
    if _is_sparse_on_gpu(value) or hasattr(value, "cpu"):
        return None
    return Taken(cupy.from_dlpack(value) if hasattr(value, "__dlpack__") else cupy.asarray(value))


def reduce_tensor(tensor: Any, keeps_device: bool) -> tuple[Any, ...]:
    """For a pickler. PyTorch's own would send all of the tensor that a slice is part of."""
    data = _bytes_of(tensor).cpu().numpy()
    return _restorer(tensor, on_gpu=keeps_device and tensor.is_cuda), (data,)


def to_host(value: Any) -> Any:
    """A NumPy, SciPy or PyTorch copy of what lies on a GPU."""
    if taken := take_from_gpu(value):
        return taken.restore(taken.array.get()) if taken.restore else taken.array.get()
    return value.get() if _is_sparse_on_gpu(value) else value.cpu()


def _is_sparse_on_gpu(value: Any) -> bool:
    return str(type(value).__module__).startswith("cupyx.scipy.sparse") and hasattr(value, "get")


def _bytes_of(tensor: Any) -> Any:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A tensor of one element counts as contiguous whatever its stride.
    return dense.as_strided((dense.numel(),), (1,)).view(sys.modules["torch"].uint8)


def _restorer(tensor: Any, on_gpu: bool) -> Callable[[Any], Any]:
    dtype, is_parameter = (
        str(tensor.dtype).removeprefix("torch."),
        type(tensor).__name__ != "Tensor",
    )
    return partial(_tensor, dtype, tuple(tensor.shape), tensor.requires_grad, is_parameter, on_gpu)


def _tensor(
    dtype: str,
    shape: tuple[int, ...],
    requires_grad: bool,
    is_parameter: bool,
    on_gpu: bool,
    data: Any,
) -> Any:
    try:
        import torch
    except ImportError:  # a submitter need not have it
        return data.view(np.dtype(dtype)).reshape(shape)
    kind = getattr(torch, dtype)
    tensor = torch.from_numpy(data).view(kind) if data.size else torch.empty(0, dtype=kind)
    tensor = tensor.reshape(shape).to("cuda" if on_gpu and torch.cuda.is_available() else "cpu")
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)
