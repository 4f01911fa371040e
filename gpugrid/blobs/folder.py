"""A data set as ordinary files: its pieces read from them, or written to them."""

import contextlib
import hashlib
import os
import posixpath
import stat
import threading
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from gpugrid.blobs.cutting import PACK_BYTES, Cutter, Found
from gpugrid.blobs.manifest import Cut, Entry, Kind, Manifest
from gpugrid.data.blobs import Blob, sources
from gpugrid.data.recent import Recent
from gpugrid.data.transfer.client import STREAMS
from gpugrid.errors import JobError
from gpugrid.platform import portable, scratch
from gpugrid.platform.names import legal_name
from gpugrid.protocol.jobs import StoredPart

T = TypeVar("T")
R = TypeVar("R")

# Lends a piece's bytes for as long as the block lasts.
Borrow = Callable[[StoredPart], contextlib.AbstractContextManager[bytes | memoryview]]


def in_threads(work: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """The results in order. Few items are taken ahead, so that memory stays bounded."""
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(STREAMS, "gpugrid-pieces") as threads:
        try:
            for item in items:
                pending.append(threads.submit(work, item))
                if len(pending) > STREAMS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            threads.shutdown(cancel_futures=True)


class Files:
    """Makes a manifest's pieces from the files that it lists."""

    _changed = "changed while the job ran; submit it again"
    _opener: Callable[[str, int], int] | None = None

    def __init__(self, manifest: Manifest, path_of: Callable[[Entry], str]) -> None:
        self.manifest, self._path_of = manifest, path_of
        self._places = {
            piece.name: (info, number)
            for info in manifest.pages
            for number, piece in enumerate(info.pieces)
        }

    def read(self, name: str) -> memoryview | None:
        """None if it has no such piece. Raises JobError if its files no longer hold it."""
        if name not in self._places:
            return None
        with _reading_lock:
            if (found := _just_read.get(name)) is not None:
                return found
        if (data := self._gather(name, cuts := self.cuts(name))) is None:
            others = f", or one of the {len(cuts) - 1:,} files after it," * (len(cuts) > 1)
            raise JobError(f"{self._path_of(cuts[0].entry)}{others} {self._changed}")
        with _reading_lock:
            return _just_read.put(name, data)

    def cuts(self, name: str) -> list[Cut]:
        """What that piece consists of, if it has one."""
        place = self._places.get(name)
        return self.manifest.page(place[0]).cuts(place[1]) if place else []

    def _gather(self, name: str, cuts: list[Cut]) -> memoryview | None:
        data, at = memoryview(bytearray(sum(cut.size for cut in cuts))), 0
        for entry, offset, size in cuts:
            try:
                with open(self._path_of(entry), "rb", opener=self._opener) as file:
                    file.seek(offset)
                    if file.readinto(data[at : (at := at + size)]) != size:
                        return None
            except OSError:
                return None
        return data if hashlib.sha256(data).hexdigest() == name else None


_reading_lock = threading.Lock()
_just_read = Recent[memoryview](2 * STREAMS)  # a lender asks for a piece in several reads


class OwnFiles(Files):
    """Files that come with a job. While this exists, tasks can fetch them from where they lie."""

    def __init__(
        self,
        names: Iterable[Found],
        path_of: Callable[[Entry], str],
        is_file: bool = False,
        pack_bytes: int = PACK_BYTES,
    ) -> None:
        cutter = Cutter(is_file, pack_bytes)
        blobs = {part.blob.name: part.blob.data for part in cutter.parts(names) if part.is_manifest}
        super().__init__(Manifest(cutter.data, lambda part: blobs[part.name] or b""), path_of)
        self.data, self._blobs = cutter.data, blobs
        sources.add(self)

    def read(self, name: str) -> memoryview | None:
        return self._blobs.get(name) or super().read(name)

    def blobs(self) -> Iterator[Blob]:
        for part in (*self.manifest.pieces(), *self.manifest.own_parts()):
            yield Blob(part.name, part.size, self.read(part.name))


class InPlace(Files):
    """A stored set whose files lie where its user has them."""

    _changed = "has changed or gone since `data put --in-place`; put the set and submit again"

    def __init__(self, manifest: Manifest, folder: str, open_file: Callable[[str], int]) -> None:
        super().__init__(manifest, lambda entry: os.path.join(folder, entry.name))
        self._opener = lambda path, _: open_file(path)


class Folder(Files):
    """A copy of a data set, which may be incomplete or damaged."""

    def __init__(self, manifest: Manifest, path: Path) -> None:
        prefix = os.path.join(path, "")
        super().__init__(manifest, lambda entry: prefix + entry.name)
        self.path = path

    def fill(self, borrow: Borrow, on_done: Callable[[int], object] = bool) -> None:
        """Make it whole. Whatever is right already stays, so this also resumes and mends."""
        if is_begun := self.path.exists():
            self._prune()
        self.path.mkdir(parents=True, exist_ok=True)

        def write(place: tuple[StoredPart, list[Cut]]) -> int:
            piece, cuts = place
            if not is_begun or self._gather(piece.name, cuts) is None:
                with borrow(piece) as data:
                    self._write(memoryview(data), cuts)
            return piece.size

        for size in in_threads(write, self._prepared()):
            on_done(size)
        top = os.path.realpath(self.path)
        for entry in self.manifest.entries():  # links come last, so nothing is written through one
            if entry.kind == Kind.LINK:
                _link(entry, top)

    def file_like(self, entry: Entry) -> bytes | None:
        """Its file of that name, if it seems to be the same as another set's packed one."""
        with contextlib.suppress(OSError), open(self._path_of(entry), "rb") as file:
            data = file.read(entry.size + 1)
            if (len(data), zlib.crc32(data)) == (entry.size, entry.crc):
                return data
        return None

    def _prepared(self) -> Iterator[tuple[StoredPart, list[Cut]]]:
        """Each piece, once the folders for its files are there."""
        for info in self.manifest.pages:
            page = self.manifest.page(info)
            for entry in page.entries:
                if any(legal_name(part) != part for part in entry.name.split("/")):
                    raise JobError(f"this system cannot have a file named {entry.name!r}")
            for parent in {posixpath.dirname(entry.name) for entry in page.entries}:
                os.makedirs(self.path / parent, exist_ok=True)
            for entry in page.entries:
                if entry.kind == Kind.EMPTY_FOLDER:
                    os.makedirs(self._path_of(entry), exist_ok=True)
                elif entry.is_file and not entry.size:
                    self._write(memoryview(b""), [Cut(entry, 0, 0)])
            yield from ((piece, page.cuts(number)) for number, piece in enumerate(page.pieces))

    def _write(self, data: memoryview, cuts: list[Cut]) -> None:
        for entry, offset, size in cuts:
            mode = 0o777 if entry.kind == Kind.PROGRAM else 0o666
            fd = portable.open_file(self._path_of(entry), os.O_WRONLY | os.O_CREAT, mode)
            try:
                part, data = data[:size], data[size:]
                while part:
                    count = portable.write_at(fd, part, offset)
                    part, offset = part[count:], offset + count
            finally:
                os.close(fd)

    def _prune(self) -> None:
        """Remove links, and all that the manifest lacks, and make the rest writable."""
        self.path.chmod(0o700 | self.path.stat().st_mode)
        self._prune_below(os.fspath(self.path), b"")

    def _prune_below(self, folder: str, prefix: bytes) -> None:
        for name in sorted(map(os.fsencode, os.listdir(folder))):
            status = os.lstat(path := os.path.join(folder, os.fsdecode(name)))
            if stat.S_ISDIR(status.st_mode):
                os.chmod(path, 0o700 | status.st_mode)
                self._prune_below(path, prefix + name + b"/")
                with contextlib.suppress(OSError):
                    os.rmdir(path)  # if it is empty
                continue
            found = self.manifest.find(prefix + name)
            entry = found[0].entries[found[1]] if found else None
            is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
            if entry and entry.is_file and is_plain and status.st_size <= entry.size:
                os.chmod(path, 0o600 | status.st_mode)
            else:
                scratch.remove(path)


def _link(entry: Entry, top: str) -> None:
    path = os.path.normpath(os.path.join(top, entry.name))
    parent, target = os.path.dirname(path), os.fsdecode(entry.target)
    if os.path.realpath(parent) != parent or os.path.isabs(target) or ".." in target.split("/"):
        raise JobError(f"refused to make the link {entry.name!r}, which would lead outside")
    real = os.path.join(top, target)
    os.symlink(os.path.relpath(real, parent), path, os.path.isdir(real))
