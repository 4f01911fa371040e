"""Saves each result in a folder, under the name of its input."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpugrid.client import log
from gpugrid.client.jobs.kept import UnfinishedMark
from gpugrid.data.output_file import OutputFile
from gpugrid.errors import InputError, JobError
from gpugrid.operations.map import guests
from gpugrid.operations.map.record import Entry, ResultRecord, digest_of
from gpugrid.portable import name_key

_SUFFIXES = (".npy", ".npz")


class Folder:
    """The output folder: NAME.npy for one array or number, NAME.npz for a tuple or dict."""

    def __init__(
        self,
        path: str,
        inputs: Sequence[str],
        origins: Sequence[str],
        force: bool,
        resume: bool | None,
    ) -> None:
        """`origins` has a hash for each input, of all that decides its result.

        `resume` is None where the caller has no such option.
        """
        if os.path.exists(path) and not os.path.isdir(path):
            raise InputError(f"{path} is not a folder; name one with -o")
        self._path, self._origins, self._names = path, origins, _stems(inputs)
        self._record, self._replaces = ResultRecord(path), force or bool(resume)
        self._inputs = {os.path.realpath(name) for name in inputs}
        self.wanted: list[int] = []  # the positions of the inputs that still need a result
        self._opening: list[Entry] = []  # for the record, before any result is written
        self._unproven = self._outdated = 0
        for position, name in enumerate(self._names):
            found = [suffix for suffix in _SUFFIXES if os.path.exists(self._file(name, suffix))]
            for file in (self._file(name, suffix) for suffix in found):
                self.protect(file)
                if not self._replaces:
                    keep = "" if resume is None else "--resume to keep it, or "
                    raise InputError(f"{file} exists; pass {keep}--force to replace it")
            if not (resume and self._is_done(name, origins[position], found)):
                self.wanted.append(position)
                self._outdated += bool(found and resume)
                self._opening += [Entry(name, origin="")] if found else []

    def _file(self, name: str, suffix: str) -> str:
        return os.path.join(self._path, name + suffix)

    def checkpoint_file(self, position: int) -> str:
        return self._file(self._names[position], ".checkpoint.pkl")

    def _is_done(self, name: str, origin: str, found: list[str]) -> bool:
        try:
            made = (found[0], digest_of(self._file(name, found[0]))) if found else ("", "")
        except OSError:
            return False
        if found and name not in self._record.entries:
            self._opening.append(entry := Entry(name, origin, *made, is_proven=False))
        else:
            entry = self._record.entries.get(name, Entry(name, origin=""))
        is_done = bool(origin) and (entry.origin, entry.suffix, entry.sha256) == (origin, *made)
        self._unproven += is_done and not entry.is_proven
        return is_done

    def protect(self, output: str) -> None:
        if os.path.realpath(output) in self._inputs:
            raise InputError(f"{output} is an input; write somewhere else")

    def create(self) -> None:
        try:
            os.makedirs(self._path, exist_ok=True)
            Path(self._path, UnfinishedMark.NAME).unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"{self._path}: {error.strerror}; choose another folder") from None
        if not os.access(self._path, os.W_OK):
            raise InputError(f"{self._path}: Permission denied; choose another folder")
        if self._opening:
            self._record.add(*self._opening)
        if self._unproven:
            log.warning(
                "keeping %d result(s) that cannot be checked, as no record says what made them;"
                " pass --force instead if the function, its arguments or the inputs have changed",
                self._unproven,
            )
        if self._outdated:
            log.warning(
                "replacing %d result(s) of another function, other arguments or another input",
                self._outdated,
            )

    def save(self, position: int, result: Any) -> str:
        """Returns why NumPy's formats cannot hold the result, or nothing. None needs no file."""
        name, origin, suffix = self._names[position], self._origins[position], ""
        try:
            arrays = {} if result is None else dict(_arrays("", result))
        except TypeError as error:
            return str(error)
        if not os.path.isdir(self._path):
            raise JobError(f"{self._path} was removed during the job; run again")
        if result is None:
            self._record.add(Entry(name, origin))
        else:
            suffix = ".npy" if "" in arrays else ".npz"
            with OutputFile(self._file(name, suffix), self._replaces) as file:
                with file.writing(), open(file.fd, "wb", closefd=False) as stream:
                    np.save(stream, arrays[""]) if "" in arrays else _save_zip(stream, arrays)
                self._record.add(Entry(name, origin, suffix, digest_of(file.part)))
                file.commit()
        for other in _SUFFIXES if self._replaces else ():
            if other != suffix:
                Path(self._file(name, other)).unlink(missing_ok=True)
        return ""


def _stems(inputs: Sequence[str]) -> list[str]:
    """Inputs of the same name get -2, -3 and so on."""
    plain = [os.path.splitext(os.path.basename(name))[0] for name in inputs]
    taken, stems = set(map(name_key, plain)), []
    counts: dict[str, int] = {}
    for stem in plain:
        name, key = stem, name_key(stem)
        while key in counts and name_key(name) in taken:
            counts[key] += 1
            name = f"{stem}-{counts[key]}"
        counts.setdefault(key, 1)
        taken.add(name_key(name))
        stems.append(name)
    return stems


def _arrays(name: str, value: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    if guests.is_tensor(value):
        value = value.detach()
    elif isinstance(value, tuple) or (isinstance(value, list) and not all(map(np.isscalar, value))):
        value = {f"arr_{number}": part for number, part in enumerate(value)}
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _arrays(f"{name}.{key}" if name else str(key) or "_", part)
    elif np.ma.is_masked(value):
        raise TypeError("a .npy file would lose its mask; return x.filled(...) or (x.data, x.mask)")
    elif (array := np.asarray(value)).dtype.hasobject:
        what = "None" if value is None else f"a {type(value).__name__}"
        what += f" as {name!r}" if name else ""
        raise TypeError(f"it returned {what}, which cannot be saved; return arrays or numbers")
    else:
        yield name, array


def _save_zip(stream: BinaryIO, arrays: dict[str, NDArray[Any]]) -> None:
    """As numpy.savez does, which cannot take an array called "file"."""
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
