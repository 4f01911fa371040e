"""Saves a program's folder whenever the program has finished a checkpoint, and restores it."""

import contextlib
import hashlib
import os
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import psutil

from gpugrid.data.archive import DistinctPaths, place_in
from gpugrid.errors import JobError
from gpugrid.operations.run.files import Version, WorkFolder
from gpugrid.operations.run.patterns import matcher
from gpugrid.operations.run.plan import decode, encode
from gpugrid.operations.run.program import RunningProgram
from gpugrid.operations.run.saves import FIRST_QUIET_S, Change, Habit, SaveDetector
from gpugrid.protocol.attempts import PIECE_BYTES, Checkpoint, Piece, Save
from gpugrid.units import KIB

VERSION = 1
_COPYING_SHARE = 0.1  # of the time, at most, goes to copying and sending
_FREE_S = 0.05  # a save that takes less never holds the next one back
_PROBE_BYTES = 4 * KIB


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
    habit: Habit
    version: int = VERSION


def restore(checkpoint: Checkpoint, folder: Path, recall: Callable[[str], bytes]) -> FolderIndex:
    """Write a checkpoint's files. Its links are left to the caller, who may not want any."""
    index = decode(checkpoint.index, FolderIndex)
    if index.version > VERSION:
        raise JobError("the checkpoint is from a newer gpugrid; upgrade this machine")
    for name in index.removed:
        place_in(folder, name).unlink(missing_ok=True)
    for parent, names, _ in os.walk(folder, topdown=False):  # those that stay are made again
        for name in names:
            with contextlib.suppress(OSError):
                os.rmdir(os.path.join(parent, name))
    paths = DistinctPaths(folder)
    for name in index.empty_folders:
        paths.of(name).mkdir(exist_ok=True)
    # Sorted as an archive is, so that a name that clashes is renamed here as among the results.
    for name, file in sorted(index.files.items()):
        with open(path := paths.of(name), "wb") as stream:
            stream.writelines(map(recall, file.pieces))
        if file.is_program:
            path.chmod(0o755)
        os.utime(path, ns=(file.written_ns, file.written_ns))
    return index


class CheckpointWatcher:
    """Looks at one attempt's folder from time to time, and sends each complete save home."""

    def __init__(
        self,
        folder: WorkFolder,
        patterns: Sequence[str],
        attempt: tuple[int, int],  # the task, and the attempt's number
        send: Callable[[Any], Any],
        resumed: FolderIndex | None,
        every_s: float,
    ) -> None:
        self.saves = 0
        self._folder, self._attempt, self._send = folder, attempt, send
        self._spec = matcher(patterns)
        self._seen = self._saved = self._matching(changed := folder.changed())
        self._probes = {name: self._probe(name, each.size) for name, each in self._seen.items()}
        self._open: dict[str, str] = {}  # the mode of each matching file that is being written
        self._detector = SaveDetector(
            resumed.habit if resumed else _stated_habit(patterns),
            {name: each.written_ns / 1e9 for name, each in self._seen.items()},
            is_stuck=not resumed and attempt[1] > 2,
        )
        # The copy that would be sent, and those of its pieces that the home lacks.
        files = resumed.files if resumed else {}
        self._copied = {name: (changed[name], files[name]) for name in files.keys() & changed}
        self._copy_of: dict[str, Version] | None = None
        self._rest: tuple[dict[str, str], tuple[str, ...], tuple[str, ...]] = {}, (), ()
        self._unsent: dict[str, bytes] = {}
        self._at_home = {piece for each in files.values() for piece in each.pieces}
        self._every_s, self._rested_at = every_s, 0.0
        # The last save that came too soon, and the whole folder as it was then.
        self._skipped: tuple[dict[str, Version], dict[str, Version]] = {}, {}

    @property
    def has_matched(self) -> bool:
        return bool(self._seen)

    def look(self, program: RunningProgram) -> None:
        start = time.monotonic()
        if self._has_save(program, time.time) and program.is_running():
            self._save()
            rest_s = (time.monotonic() - start - _FREE_S) / _COPYING_SHARE
            self._rested_at = start + max(self._every_s, rest_s)

    def look_last(self, program: RunningProgram) -> None:
        """After an exit of the program's own accord, unless it was last seen in mid-write."""
        was_writing, self._rested_at = not all(map(self._is_log, self._open)), 0.0
        if not was_writing and self._has_save(program, lambda: time.time() + FIRST_QUIET_S):
            self._save()

    def _has_save(self, program: RunningProgram, clock: Callable[[], float]) -> bool:
        """Whether there is a new, complete save. If so, it has been copied."""
        changed = self._folder.changed()
        if (now := self._matching(changed)) == self._saved or not now:
            self._seen = now
            return False
        was_open, self._open = self._open, self._being_written(program.processes(), now)
        self._note(now, was_open)
        core = {name: each for name, each in now.items() if not self._is_log(name)}
        if core.keys() & self._open or (core and core.items() <= self._saved.items()):
            return False
        is_skipped = self._skipped[0] == (core or now)
        if time.monotonic() < self._rested_at:
            self._skipped = self._skipped if is_skipped else (core or now, changed)
            return False
        # The copy is made at once, so that the other files are as they were at the save.
        if self._copy_of != (core or now):
            has_moved_on = is_skipped and changed != self._skipped[1]
            if has_moved_on or not self._copy(changed, core or now):
                return False
        return self._detector.is_complete(clock()) if core else self._ends_lines(now)

    def _matching(self, files: dict[str, Version]) -> dict[str, Version]:
        return {name: each for name, each in files.items() if self._spec.match_file(name)}

    def _is_log(self, name: str) -> bool:
        is_appended = self._open.get(name, "").startswith("a")
        return is_appended or name.endswith(".log") or self._detector.is_bystander(name)

    def _being_written(
        self, processes: Iterable[psutil.Process], names: Iterable[str]
    ) -> dict[str, str]:
        paths = {str(self._folder.path / name): name for name in names}
        found = {}
        for process in processes:
            with contextlib.suppress(psutil.Error):
                for file in process.open_files():
                    if file.path in paths and (mode := getattr(file, "mode", "w")) != "r":
                        found[paths[file.path]] = mode
        return found

    def _note(self, now: dict[str, Version], was_open: dict[str, str]) -> None:
        changes, backups = [], self._backups(now)
        for name, version in now.items():
            if (before := self._seen.get(name)) == version:
                continue
            continues = name.endswith(".log") or self._open.get(name, "").startswith("a")
            if before and before.inode == version.inode and before.size <= version.size:
                is_longer = before.size < version.size
                same_start = is_longer and self._probe(name, before.size) == self._probes.get(name)
                continues = continues or same_start or name in was_open
            changes.append(Change(name, version.written_ns / 1e9, continues or name in backups))
            self._probes[name] = self._probe(name, version.size)
        self._detector.note(changes, now)
        self._seen = now

    def _backups(self, now: dict[str, Version]) -> Collection[str]:
        """The files of an earlier save that have just been renamed, to make way for the next."""
        left = {each: name for name, each in self._seen.items() if now.get(name) != each}
        old_names = {name: left[each] for name, each in now.items() if each in left}
        return old_names.keys() if now.keys() & old_names.values() else ()

    def _probe(self, name: str, size: int) -> int:
        """A checksum of both ends of a file's first `size` bytes."""
        with contextlib.suppress(OSError), open(self._folder.path / name, "rb") as file:
            start = file.read(length := min(size, _PROBE_BYTES))
            file.seek(size - length)
            return zlib.crc32(start + file.read(length))
        return 0

    def _ends_lines(self, logs: Iterable[str]) -> bool:
        """Where a program resumes from its log alone, any whole line is a save."""
        lasts = (self._copied[name][1].pieces[-1:] for name in logs if name in self._copied)
        return all(self._unsent.get(each, b"\n").endswith(b"\n") for last in lasts for each in last)

    def _copy(self, changed: dict[str, Version], core: dict[str, Version]) -> bool:
        """False if the program went on to its next save meanwhile."""
        self._copy_of, links, copied = None, self._folder.links(), {}
        for name, version in changed.items():
            if (known := self._copied.get(name)) and known[0] == version:
                copied[name] = known
            elif name not in links:
                with contextlib.suppress(FileNotFoundError):
                    copied[name] = version, self._read(name, version)
        self._copied = copied
        needed = {piece for _, each in copied.values() for piece in each.pieces}
        self._unsent = {name: data for name, data in self._unsent.items() if name in needed}
        after = self._folder.versions()
        if core.items() <= after.items():
            removed = tuple(self._folder.original.keys() - after)
            self._copy_of, self._rest = core, (links, removed, self._folder.empty_folders())
        return self._copy_of is not None

    def _read(self, name: str, version: Version) -> SavedFile:
        pieces = []
        with open(path := self._folder.path / name, "rb") as file:
            while data := file.read(min(PIECE_BYTES, version.size - file.tell())):
                pieces.append(piece := hashlib.sha256(data).hexdigest())
                if piece not in self._at_home:
                    self._unsent[piece] = data
        return SavedFile(tuple(pieces), version.written_ns, os.access(path, os.X_OK))

    def _save(self) -> None:
        files = {name: each for name, (_, each) in self._copied.items()}
        for data in self._unsent.values():
            self._send(Piece(*self._attempt, data))
        pieces = {piece for each in files.values() for piece in each.pieces}
        index = encode(FolderIndex(files, *self._rest, self._detector.habit))
        self._send(Save(*self._attempt, Checkpoint(index, tuple(pieces))))
        self._unsent, self._at_home, self._saved = {}, pieces, self._seen
        self.saves += 1


def _stated_habit(patterns: Sequence[str]) -> Habit:
    """One file that is named outright is a whole save, with no need to learn that."""
    habit = Habit()
    if len(patterns) == 1 and not {*"*?["} & {*patterns[0]}:
        return Habit([habit.role(patterns[0].lstrip("/"))])
    return habit
