"""Small arrays of plain numbers that a job takes whole: templates, taps and windows."""

import csv
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.errors import InputError
from gpugrid.operations.detached.journal import remembered
from gpugrid.readers.arrays import on_host
from gpugrid.text import decode_text

_SUFFIXES = (".npy", ".npz", ".csv", ".tsv", ".txt")
_FEW_COLUMNS = 3
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's #N/A or #DIV/0!


def holds_numbers(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(_SUFFIXES)


@remembered
def load_arrays(given: Any) -> list[NDArray[Any]]:
    """An array of any library, or those in a file. Integers are not scaled."""
    if not isinstance(given, str | os.PathLike):
        return [np.asarray(on_host(given))]
    path = os.fspath(given)
    try:
        if not path.lower().endswith((".npy", ".npz")):
            return _table(path)
        if isinstance(stored := np.load(path), np.ndarray):
            return [stored]
        with stored:
            return [stored[name] for name in stored.files]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}; check the path") from None
    except InputError:
        raise
    except Exception as error:  # NumPy, zipfile and zlib each have their own
        cause = str(error).partition("\n")[0][:100]
        raise InputError(
            f"{path} is no plain table of numbers ({cause}); save it with numpy.save, or as a .npz"
            " file if the lengths differ"
        ) from None


def _table(path: str) -> list[NDArray[Any]]:
    """A row or a column as one array, and a table as one for each row."""
    numbered = enumerate(decode_text(Path(path).read_bytes(), "replace").split("\n"), 1)
    lines = {at: line for at, line in numbered if not _COMMENT.match(line.strip())}
    text = "".join(lines.values())
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it as that, or with numpy.save")
    separator = next((mark for mark in ";\t," if mark in text), " ")
    rows = [row for at in lines if (row := _row(lines[at], separator, f"{path}, line {at}"))]
    if len(rows) > _FEW_COLUMNS and 1 < (columns := max(map(len, rows))) <= _FEW_COLUMNS:
        raise InputError(  # such as times and values
            f"{path} has {columns} columns, and each row would count as an array of its own;"
            " keep only the column of values, with decimal points, or save it with numpy.save"
        )
    if all(len(row) == 1 for row in rows):
        rows = [[row[0] for row in rows]]
    return [np.array(row) for row in rows]


def _row(line: str, separator: str, where: str) -> list[complex]:
    line = line.lstrip(" ").rstrip(f"{separator} \t\n")
    cells, row = next(csv.reader([line], delimiter=separator, skipinitialspace=True)), []
    for cell in cells:
        try:
            text = cell.replace(",", ".") if separator == ";" else cell
            row.append(complex(text) if "j" in text else float(text))
        except ValueError:
            raise InputError(
                f"{where}: {cell[:30]!r} is not a number; correct it, or start a header with #"
            ) from None
    return row
