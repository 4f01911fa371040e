"""Small arrays of plain numbers that a job takes whole: templates, taps and windows."""

import os
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.errors import InputError
from gpugrid.operations.detached.journal import remembered
from gpugrid.readers.arrays import on_host

_SUFFIXES = (".npy", ".npz", ".csv", ".txt")
_FEW_COLUMNS = 3


def holds_numbers(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(_SUFFIXES)


@remembered
def load_arrays(given: Any) -> list[NDArray[Any]]:
    """An array of any library, or those in a file. Integers are not scaled."""
    if not isinstance(given, str | os.PathLike):
        return [np.asarray(on_host(given))]
    path = os.fspath(given)
    try:
        if path.lower().endswith(".npz"):
            with np.load(path) as archive:
                return [archive[name] for name in archive.files]
        if path.lower().endswith(".npy"):
            return [np.load(path)]
        with open(path, encoding="utf-8-sig") as file, warnings.catch_warnings(action="ignore"):
            lines = file.readlines()
            table = np.loadtxt(lines, delimiter="," if "," in "".join(lines) else None, ndmin=1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}; check the path") from None
    except Exception as error:  # NumPy, zipfile and zlib each have their own
        cause = str(error).partition("\n")[0][:100]
        fix = "save it with numpy.save, or as a .npz file if the lengths differ"
        if not path.lower().endswith((".npy", ".npz")):
            fix = "keep only numbers with decimal points, and start a header with #"
        raise InputError(f"{path} is no plain table of numbers ({cause}); {fix}") from None
    if table.ndim == 2 and table.shape[1] <= _FEW_COLUMNS < len(table):  # such as times and values
        raise InputError(
            f"{path} has {table.shape[1]} columns, and each row would count as an array of its own;"
            " keep only the column of values, or save it with numpy.save if that is meant"
        )
    return [table]
