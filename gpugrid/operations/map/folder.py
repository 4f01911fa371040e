"""Saves each result in a folder, under the name of its input."""

import dataclasses
import os
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.output_file import OutputFile
from gpugrid.errors import InputError

_SUFFIXES = (".npy", ".npz")


class Folder:
    """The output folder: NAME.npy for one array or number, NAME.npz for a tuple or dict."""

    def __init__(self, path: str, inputs: Sequence[str], force: bool, resume: bool) -> None:
        if os.path.exists(path) and not os.path.isdir(path):
            raise InputError(f"{path} is not a folder; name one with -o")
        self._path, self._force = path, force
        self._stems = [os.path.join(path, stem) for stem in _stems(inputs)]
        self.wanted: list[int] = []  # the positions of the inputs that still need a result
        self._inputs = {os.path.realpath(name) for name in inputs}
        for position, stem in enumerate(self._stems):
            found = [stem + suffix for suffix in _SUFFIXES if os.path.exists(stem + suffix)]
            for name in found:
                self.protect(name)
                if not (force or resume):
                    raise InputError(
                        f"{name} exists; pass --resume to keep it, or --force to replace it"
                    )
            if not (found and resume):
                self.wanted.append(position)

    def protect(self, output: str) -> None:
        if os.path.realpath(output) in self._inputs:
            raise InputError(f"{output} is an input; write somewhere else")

    def create(self) -> None:
        try:
            os.makedirs(self._path, exist_ok=True)
        except OSError as error:
            raise InputError(f"{self._path}: {error.strerror}; choose another folder") from None
        if not os.access(self._path, os.W_OK):
            raise InputError(f"{self._path}: Permission denied; choose another folder")

    def save(self, position: int, result: Any) -> str:
        """Returns why NumPy's formats cannot hold the result, or nothing."""
        try:
            arrays, stem = dict(_arrays("", result)), self._stems[position]
        except TypeError as error:
            return str(error)
        suffix, other = _SUFFIXES if "" in arrays else _SUFFIXES[::-1]
        with OutputFile(stem + suffix, self._force) as file:
            with file.writing(), open(file.fd, "wb", closefd=False) as stream:
                if "" in arrays:
                    np.save(stream, arrays[""])
                else:
                    _save_zip(stream, arrays)
            file.commit()
            if self._force and os.path.isfile(stem + other):
                with file.writing():
                    os.unlink(stem + other)
        return ""


def _stems(inputs: Sequence[str]) -> list[str]:
    """Inputs of the same name get -2, -3 and so on."""
    plain = [os.path.splitext(os.path.basename(name))[0] for name in inputs]
    taken, stems = set(plain), []
    counts: dict[str, int] = {}
    for stem in plain:
        name = stem
        while stem in counts and name in taken:
            counts[stem] += 1
            name = f"{stem}-{counts[stem]}"
        counts.setdefault(stem, 1)
        taken.add(name)
        stems.append(name)
    return stems


def _arrays(name: str, value: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) or (isinstance(value, list) and not all(map(np.isscalar, value))):
        value = {f"arr_{number}": part for number, part in enumerate(value)}
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _arrays(f"{name}.{key}" if name else str(key) or "_", part)
    elif (array := np.asarray(value)).dtype.hasobject:
        what = "None" if value is None else f"a {type(value).__name__}"
        raise TypeError(f"it returned {what}, which cannot be saved; return arrays or numbers")
    else:
        yield name, array


def _save_zip(stream: BinaryIO, arrays: dict[str, NDArray[Any]]) -> None:
    """As numpy.savez does, which cannot take an array called "file"."""
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
