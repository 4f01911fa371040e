"""A program's folder as it is stored at a save, and how that is restored."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PureWindowsPath

import msgspec

from gpugrid.data.archive import DistinctPaths, place_in
from gpugrid.errors import JobError
from gpugrid.operations.run.plan import decode
from gpugrid.operations.run.saves import Habit
from gpugrid.platform.names import problem_on_windows
from gpugrid.protocol.attempts import Checkpoint

RecallPieces = Callable[[Iterable[str]], Iterator[bytes]]  # their bytes, from their names

VERSION = 2
# How files of gzip, bzip2, xz, zstd, lz4 and zlib start, and a zip archive that is compressed.
_COMPRESSED = re.compile(
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|\x78[\x01\x5e\x9c\xda]"
    rb"|PK\x03\x04.{4}[^\0]",
    re.DOTALL,
)


class SavedFile(msgspec.Struct, frozen=True):
    """One file of a checkpoint."""

    pieces: tuple[str, ...]
    written_ns: int  # a program may resume from whichever is newest
    is_program: bool


class FolderIndex(msgspec.Struct, frozen=True):
    """How a task's folder differs from the project: the index of a program's `Checkpoint`."""

    files: dict[str, SavedFile]
    links: dict[str, str]
    removed: tuple[str, ...]
    empty_folders: tuple[str, ...]
    habit: Habit  # that of version 1 has none of today's fields, and so is learnt again
    left_out: dict[str, str] = {}  # and why
    folder: str = ""  # its real path, which programs store; unknown in version 1
    system: str = "linux"
    version: int = VERSION


def index_of(checkpoint: Checkpoint) -> FolderIndex:
    index = decode(checkpoint.index, FolderIndex)
    if index.version > VERSION:
        raise JobError("the checkpoint is from a newer gpugrid; upgrade this machine")
    return index


def suits_both_systems(index: FolderIndex, recall: RecallPieces) -> bool:
    """Whether it is seen to hold neither its folder's path nor a pickled one, and no odd name."""
    if problem_on_windows([*index.files, *index.empty_folders], index.links):
        return False
    signs = PureWindowsPath(index.folder).parent.name.encode(), b"PosixPath", b"WindowsPath"
    for file in index.files.values():
        before = b""
        for piece in recall(file.pieces):
            text = before + piece
            if (not before and _COMPRESSED.match(piece)) or any(each in text for each in signs):
                return False
            before = text[-len(signs[0]) :]
    return True


def restore(
    checkpoint: Checkpoint,
    folder: Path,
    recall: RecallPieces,
    on_rename: Callable[[str, str], object] = lambda old, new: None,
) -> FolderIndex:
    """Write a checkpoint's files. Its links are left to the caller, who may not want any."""
    index = index_of(checkpoint)
    for name in index.removed:
        place_in(folder, name).unlink(missing_ok=True)
    for parent, names, _ in os.walk(folder, topdown=False):  # those that stay are made again
        for name in names:
            with contextlib.suppress(OSError):
                os.rmdir(os.path.join(parent, name))
    paths = DistinctPaths(folder)
    for name in index.empty_folders:
        paths.of(name).mkdir(exist_ok=True)
    newest_ns: dict[Path, int] = {}
    # Sorted as an archive is, so that a name that clashes is renamed here as among the results.
    files = sorted(index.files.items())
    pieces = recall(piece for _, file in files for piece in file.pieces)
    for name, file in files:
        with open(path := paths.of(name), "wb") as stream:
            stream.writelines(itertools.islice(pieces, len(file.pieces)))
        if file.is_program:
            path.chmod(0o755)
        os.utime(path, ns=(file.written_ns, file.written_ns))
        for above in path.relative_to(folder).parents[:-1]:
            newest_ns[above] = max(file.written_ns, newest_ns.get(above, 0))
    for above, written_ns in newest_ns.items():  # a program may remove its oldest folder
        os.utime(folder / above, ns=(written_ns, written_ns))
    for old, new in paths.renamed.items():
        on_rename(old, new)
    return index
