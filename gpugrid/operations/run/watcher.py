"""Watches a program's folder, and sends it home as it was at each whole save."""

import contextlib
import hashlib
import os
import re
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpugrid.errors import printable
from gpugrid.operations.run.checkpoints import FolderIndex, SavedFile
from gpugrid.operations.run.files import UNREADABLE, Listing, Version, WorkFolder, name_each
from gpugrid.operations.run.patterns import matcher
from gpugrid.operations.run.plan import encode
from gpugrid.operations.run.program import RunningProgram
from gpugrid.operations.run.saves import Habit, SaveDetector, Write
from gpugrid.platform.portable import SYSTEM
from gpugrid.protocol.attempts import PIECE_BYTES, Checkpoint, NotSaved
from gpugrid.units import KIB

_COPYING_SHARE = 0.1  # of the time, at most, goes to copying and sending
_FREE_S = 0.05  # a save that takes less never holds the next one back
_SAME_MOMENT_NS = 50_000_000
_PROBE_BYTES = 4 * KIB
_COUNT = re.compile(r"(?<!\\)#")  # in a pattern, the number of a save


class _Open(NamedTuple):
    """A file that is open for writing."""

    since_s: float
    appends: bool


@dataclass
class _Copy:
    """The folder at a moment that may turn out to be the end of a save."""

    save: dict[str, Version]
    files: dict[str, tuple[Version, SavedFile]]
    listing: Listing
    is_sent: bool = False


class CheckpointWatcher:
    """Looks at one attempt's folder from time to time."""

    def __init__(
        self,
        folder: WorkFolder,
        patterns: Sequence[str],
        send: Callable[[Iterable[bytes], Checkpoint], NotSaved | None],  # with its new pieces
        resumed: FolderIndex | None,
        every_s: float,
    ) -> None:
        self.saves = 0
        self._folder, self._send, self._every_s = folder, send, every_s
        self._spec = matcher([_COUNT.sub("[0-9]*", each) for each in patterns])
        # One file that is named outright is a whole save, with no need to learn that.
        self._only = re.sub(r"\\(.)", r"\1", patterns[0]).lstrip("/") if len(patterns) == 1 else ""
        self._counted = matcher([_COUNT.sub(r"\\#", e) for e in patterns if _COUNT.search(e)])
        self._detector = SaveDetector(resumed.habit if resumed else Habit())
        self._listed = self._matching(changed := folder.changed(listing := folder.scan()))
        self._closed = self._listed  # each matching file as it was when it was last seen closed
        self._probes = {name: self._probe(name, each.size) for name, each in self._listed.items()}
        self._open: dict[str, _Open] = {}
        files = resumed.files if resumed else {}
        restored = {name: (changed[name], files[name]) for name in files.keys() & changed}
        self._copy = _Copy(self._listed, restored, listing, is_sent=True)
        self._at_home = {piece for each in files.values() for piece in each.pieces}
        self._unsent: dict[str, bytes] = {}  # the pieces of the copy that the home lacks
        self._looked_at, self._rested_at, self._spent_s = time.monotonic(), 0.0, 0.0
        self._warnings = name_each(resumed.left_out, "its checkpoint") if resumed else []

    @property
    def has_match(self) -> bool:
        """Whether any file has matched the patterns in this attempt."""
        return bool(self._listed or self._probes)

    def warnings(self, has_succeeded: bool) -> list[str]:
        """Once the program has ended."""
        folder = self._folder
        if has_succeeded and not (self.has_match or self._matching(folder.changed(folder.scan()))):
            self._warn("it wrote no file that --checkpoint names")
        return self._warnings

    def look(self, program: RunningProgram) -> None:
        with program.sharing_files():
            has_save = self._has_save(program)
        if has_save and program.is_running():
            self._save()

    def look_last(self, program: RunningProgram) -> None:
        """After an exit of the program's own accord, unless it was last seen in mid-write."""
        self._rested_at = 0.0
        if not self._is_writing() and self._has_save(program):
            self._save()

    def _has_save(self, program: RunningProgram) -> bool:
        """Whether the copy is of a whole save that the home lacks."""
        before, self._looked_at = self._looked_at, time.monotonic()
        changed = self._folder.changed(listing := self._folder.scan())
        now, listed, was_writing = self._matching(changed), self._listed, self._is_writing()
        if self._open or now != listed:
            self._listed, self._open = now, self._being_written(program, now)
            if self._note(now, self._looked_at - before):
                self._save()  # the next save has begun, so the copy from before that is whole
        for name in filter(self._detector.is_successor, self._open):
            del changed[name]
        names = now if (is_named := now.keys() == {self._only}) else self._detector.save
        save = {name: now[name] for name in names if name in now}
        is_unfinished = self._is_writing() or not save or len(save) < len(names)
        if is_unfinished or time.monotonic() < self._rested_at:
            return False
        if save != self._copy.save:
            # The other files must be as they were at the save, so it is copied at once or never.
            is_news = before >= self._rested_at and (was_writing or save.items() - listed.items())
            latest_ns = max(each.touched_ns for each in save.values()) + _SAME_MOMENT_NS
            if is_news or all(each.touched_ns <= latest_ns for each in changed.values()):
                self._make_copy(save, changed, listing)
        elif self._has_tidied(changed, listing):
            self._make_copy(save, changed, listing)
        if self._copy.is_sent or save != self._copy.save:
            return False
        return self._ends_lines() if is_named else self._detector.is_whole

    def _matching(self, files: dict[str, Version]) -> dict[str, Version]:
        return {name: each for name, each in files.items() if self._spec.match_file(name)}

    def _is_writing(self) -> bool:
        """Whether a file of the latest save may still be open."""
        detector = self._detector
        if self._only in self._open:
            return not self._open[self._only].appends
        return not all(detector.is_bystander(n) or detector.is_successor(n) for n in self._open)

    def _note(self, now: dict[str, Version], for_s: float) -> bool:
        """Tell the detector what was written. Whether that shows the copy to be of a whole save."""
        detector, closed = self._detector, self._closed
        is_copied = self._copy.save == {name: closed.get(name) for name in detector.save}
        # A file that is renamed to make way for its successor is a backup, and no new write.
        replaced = (name for name in closed.keys() & now if closed[name].write != now[name].write)
        backups = {closed[name].write for name in replaced if not detector.is_bystander(name)}
        self._closed, writes = {name: closed[name] for name in closed.keys() & now}, []
        # Times are coarse, but a new file usually gets the next inode.
        shut = [(now[name].touched_ns, now[name].inode, name) for name in now.keys() - self._open]
        for *_, name in sorted(shut):
            old = closed.get(name)
            new = self._closed[name] = now[name]
            if (old and old.write == new.write) or (
                new.write in backups and name not in self._probes
            ):
                continue
            appends = False
            if old and old.inode == new.inode and old.size < new.size:
                appends = self._probe(name, old.size) == self._probes.get(name)
            self._probes[name] = self._probe(name, new.size)
            self._note_counter(name)
            writes.append(Write(name, new.touched_ns / 1e9, appends))
        open_since_s = {name: each.since_s for name, each in self._open.items()}
        was_whole = detector.note(writes, for_s, now, open_since_s)
        return was_whole and is_copied and not self._copy.is_sent

    def _note_counter(self, name: str) -> None:
        """A number that a pattern writes as # counts saves."""
        for number in re.finditer(r"\d+", name):
            if self._counted.match_file(f"{name[: number.start()]}#{name[number.end() :]}"):
                self._detector.habit.counters.add(name[: number.start()])

    def _being_written(
        self, program: RunningProgram, files: dict[str, Version]
    ) -> dict[str, _Open]:
        paths = {str(self._folder.path / name): name for name in files}
        found = {paths[path]: appends for path, appends in program.writing(paths).items()}
        for path, name in paths.items():  # one may have been finished since it was listed
            with contextlib.suppress(OSError):
                if os.stat(path).st_size != files[name].size:
                    found.setdefault(name, False)
        return {
            name: self._open.get(name) or _Open(files[name].touched_ns / 1e9, appends)
            for name, appends in found.items()
        }

    def _probe(self, name: str, size: int) -> int:
        """A checksum of both ends of a file's first `size` bytes."""
        with contextlib.suppress(OSError), open(self._folder.path / name, "rb") as file:
            start = file.read(length := min(size, _PROBE_BYTES))
            file.seek(size - length)
            return zlib.crc32(start + file.read(length))
        return 0

    def _has_tidied(self, changed: dict[str, Version], listing: Listing) -> bool:
        """Whether all it has done since the copy is to remove older saves, or to set a link."""
        copied = {name: version for name, (version, _) in self._copy.files.items()}
        files = {name: each for name, each in changed.items() if name not in listing.links}
        has_less = self._matching(files).keys() < self._matching(copied).keys()
        is_other = has_less or listing.links != self._copy.listing.links
        return is_other and files.items() <= copied.items()

    def _ends_lines(self) -> bool:
        """Of a file that stays open to be appended to, only whole lines are a save."""
        lasts = (self._copy.files[name][1].pieces[-1:] for name in self._open)
        return all(self._unsent.get(each, b"\n").endswith(b"\n") for last in lasts for each in last)

    def _make_copy(
        self, save: dict[str, Version], changed: dict[str, Version], listing: Listing
    ) -> None:
        start, files = time.monotonic(), {}
        for name in sorted(changed.keys() - listing.links, key=lambda name: name not in save):
            if (known := self._copy.files.get(name)) and known[0] == changed[name]:
                files[name] = known
            else:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    files[name] = changed[name], self._read(name, changed[name])
        needed = {piece for _, each in files.values() for piece in each.pieces}
        self._unsent = {name: data for name, data in self._unsent.items() if name in needed}
        after = self._folder.scan()
        unread = [name for name, why in after.left_out.items() if why == UNREADABLE]
        if unread := sorted(filter(self._spec.match_file, unread)):
            self._warn(f"a checkpoint was not saved: {printable(unread[0])} cannot be read")
        is_spoilt = unread or not save.items() <= after.files.items()  # the next save has begun
        self._copy = _Copy({} if is_spoilt else save, files, listing, is_sent=bool(is_spoilt))
        self._spent_s += time.monotonic() - start

    def _read(self, name: str, version: Version) -> SavedFile:
        pieces = []
        with open(path := self._folder.path / name, "rb") as file:
            while data := file.read(min(PIECE_BYTES, version.size - file.tell())):
                pieces.append(piece := hashlib.sha256(data).hexdigest())
                if piece not in self._at_home:
                    self._unsent[piece] = data
        return SavedFile(
            tuple(pieces), version.written_ns, bool(os.stat(path).st_mode & stat.S_IXUSR)
        )

    def _save(self) -> None:
        start, self._copy.is_sent = time.monotonic(), True
        index = self._index()
        pieces = {piece for each in index.files.values() for piece in each.pieces}
        if refusal := self._send(self._unsent.values(), Checkpoint(encode(index), tuple(pieces))):
            self._warn(f"a checkpoint was not saved: {refusal.reason}")
            self._copy.files = {}  # to be read again, rather than held in memory
        else:
            self._at_home = pieces
            self.saves += 1
        spent_s, self._spent_s, self._unsent = self._spent_s + time.monotonic() - start, 0.0, {}
        self._rested_at = start + max(self._every_s, (spent_s - _FREE_S) / _COPYING_SHARE)

    def _index(self) -> FolderIndex:
        folder, listing, habit = self._folder, self._copy.listing, self._detector.habit
        files = {name: each for name, (_, each) in self._copy.files.items()}
        # An empty checkpoint-30 is the start of the next save, and would be taken for the newest.
        empty = tuple(e for e in listing.empty_folders if habit.read(e + "/")[0] not in habit.kinds)
        rest = folder.new_links(listing), folder.removed(listing), empty
        return FolderIndex(files, *rest, habit, listing.left_out, str(folder.path), SYSTEM)

    def _warn(self, message: str) -> None:
        if not any(each.startswith(message.partition(":")[0]) for each in self._warnings):
            self._warnings.append(message)
