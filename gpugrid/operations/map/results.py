"""Takes what a function has returned apart, before its next call can change any of it."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpugrid.errors import JobError
from gpugrid.operations.map import guests, pickling
from gpugrid.operations.map.array_tree import DEVICE_TYPES, ArrayTree, Taken, take_apart
from gpugrid.pipeline.engine import Engine


def take_result(
    call: Callable[[], Any], engine: Engine, is_alone: bool, leaves_process: bool
) -> ArrayTree:
    """Make the call. The tree's arrays are still to be downloaded; the rest is on the host."""
    tree = take_apart(call(), partial(_convert, engine))
    for at in range(0 if is_alone else len(tree.arrays)):
        if not _is_private(tree.arrays, at):  # perhaps a buffer that each call writes to
            tree.arrays[at] = tree.arrays[at].copy()
    if not leaves_process:
        may_hold_arrays = tree.holds_objects and not engine.device.is_host
        return (
            tree._replace(others=pickling.copy_for_host(tree.others)) if may_hold_arrays else tree
        )
    try:
        return tree.pickled_with(pickling.dumps_for_host)
    except MemoryError:
        raise
    except Exception as error:
        raise JobError(
            f"its result cannot be sent ({error}); return arrays and plain values"
        ) from None


def _convert(engine: Engine, value: Any) -> Any:
    taken = Taken(value) if type(value) is engine.xp.ndarray else None
    if not (taken or engine.device.is_host) and guests.is_on_gpu(value):
        taken = guests.take_from_gpu(value)
    if not taken or taken.array.dtype.char not in DEVICE_TYPES:
        return value
    return taken if taken.array.flags.c_contiguous else taken._replace(array=taken.array.copy("C"))


def _is_private(arrays: list[Any], at: int) -> bool:
    """Whether nothing but the list can reach that array's memory."""
    # CuPy says that an array owns its data even where that is another library's.
    is_own = arrays[at].flags.owndata and (
        isinstance(arrays[at], np.ndarray) or type(arrays[at].data.mem).__name__ == "PooledMemory"
    )
    return bool(is_own) and sys.getrefcount(arrays[at]) == 2
