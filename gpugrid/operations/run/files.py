"""A task's own copy of the project, and what the program has done to it."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpugrid.operations.run.plan import ORDER_FILE, decode
from gpugrid.operations.run.project import is_environment

_PROJECT_WRITTEN_S = 946_728_000  # the first day of 2000


class Version(NamedTuple):
    """Differs whenever a file's contents may."""

    inode: int
    size: int
    written_ns: int


class WorkFolder:
    """The folder that a program runs in. Make this once the project's files are there."""

    def __init__(self, path: Path) -> None:
        self.path, order = path, dict[str, int]()
        with contextlib.suppress(FileNotFoundError):
            order = decode((path / ORDER_FILE).read_bytes(), dict[str, int])
            (path / ORDER_FILE).unlink()
        # A file's time is coarse, so a change straight after unpacking might not show in it.
        # And a checkpoint must be newer than the project in every attempt, however late that is.
        for name in self.versions():
            written_s = _PROJECT_WRITTEN_S + order.get(name, len(order))
            os.utime(path / name, (written_s, written_s))
        self.original = self.versions()

    def versions(self) -> dict[str, Version]:
        """Of each file, by its name. A link counts if it leads to a file in the folder."""
        return dict(self._scan(str(self.path), ""))

    def changed(self) -> dict[str, Version]:
        """The files that the program made or changed."""
        found = self.versions().items()
        return {name: version for name, version in found if self.original.get(name) != version}

    def links(self) -> dict[str, str]:
        """Where each link leads. Within the folder that is relative: each attempt has its own."""
        found = {}
        for folder, names in self._walk():
            for path in (folder / name for name in names):
                with contextlib.suppress(OSError):
                    if Path(target := os.readlink(path)).is_relative_to(self.path):
                        target = os.path.relpath(target, folder)
                    found[path.relative_to(self.path).as_posix()] = target
        return found

    def empty_folders(self) -> tuple[str, ...]:
        empty = (folder for folder, names in self._walk() if not names and folder != self.path)
        return tuple(each.relative_to(self.path).as_posix() for each in empty)

    def _walk(self) -> Iterator[tuple[Path, list[str]]]:
        for folder, folders, files in os.walk(self.path):
            folders[:] = [each for each in folders if not is_environment(Path(folder, each))]
            yield Path(folder), [*folders, *files]

    def _scan(self, folder: str, prefix: str) -> Iterator[tuple[str, Version]]:
        try:
            entries = list(os.scandir(folder))
        except OSError:
            return
        for entry in entries:
            with contextlib.suppress(OSError):  # the program may be removing it
                if entry.is_dir(follow_symlinks=False):
                    if entry.name != "__pycache__" and not is_environment(Path(entry)):
                        yield from self._scan(entry.path, f"{prefix}{entry.name}/")
                elif not entry.is_symlink() or self._holds(entry.path):
                    status = entry.stat()
                    if stat.S_ISREG(status.st_mode):
                        version = Version(status.st_ino, status.st_size, status.st_mtime_ns)
                        yield prefix + entry.name, version

    def _holds(self, link: str) -> bool:
        return Path(os.path.realpath(link)).is_relative_to(self.path)
