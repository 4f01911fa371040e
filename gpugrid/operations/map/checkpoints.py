"""`gpugrid.checkpoint` and `restore`, with which a mapped function outlasts evictions."""

import contextlib
import hashlib
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import msgspec
import numpy as np

from gpugrid.data.frames import Frames, loads, section, sizes_of
from gpugrid.data.transfer.client import TransferFailed
from gpugrid.errors import InputError, JobError
from gpugrid.operations.map.pickling import snapshot
from gpugrid.protocol.attempts import PIECE_BYTES, Begin, Begun, Checkpoint, Recall, Save
from gpugrid.runtime.context import Context
from gpugrid.runtime.save_interval import save_interval_s
from gpugrid.units import GIB, format_size

MOST_BYTES = 16 * GIB
_VERSION = 1


class _Index(msgspec.Struct, frozen=True):
    """The frames that the pieces hold, end to end: the state's large buffers, then its pickle."""

    sizes: list[int]
    version: int = _VERSION


def checkpoint(state: Any, force: bool = False) -> None:
    """Save `state` for this input, if a save is due. Otherwise, or outside a grid, do nothing.

    `state` is a nest of plain values and NumPy, CuPy or PyTorch arrays. The call waits only for a
    copy of it, which then travels in the background. With `force` it saves now, and returns once
    the save is safe from an eviction.
    """
    if saver := _saver.get():
        saver.save(state, force)


def restore(default: Any = None) -> Any:
    """What this input last saved with `checkpoint`, on whichever desktop; or else `default`."""
    return saver.restore(default) if (saver := _saver.get()) else default


class Saver:
    """The checkpoints of one call."""

    def __init__(self, context: Context, index: int, every_s: float | None) -> None:
        self._context, self._index, self._every_s = context, index, every_s
        self._began = time.monotonic()
        self._due_at = self._began + save_interval_s(0.0, 0.0, None, every_s)
        self._attempt = 0  # until the home has been asked
        self._last: Checkpoint | None = None
        self._sending: Future[None] | None = None
        self._has_ended = self._has_warned = False

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        token = _saver.set(self)
        try:
            yield
        except Exception:  # a retry of the failed call can use the last save
            with contextlib.suppress(Exception):
                self._await_last()
            raise
        finally:
            self._has_ended = True
            _saver.reset(token)

    def save(self, state: Any, force: bool) -> None:
        if self._sending and (force or self._sending.done()):
            self._await_last()
        if not force and (self._sending or time.monotonic() < self._due_at):
            return
        began = time.monotonic()
        frames = _frames_of(state)
        self._sending = sending = Future[None]()
        arguments = frames, time.monotonic() - began, sending
        threading.Thread(
            target=self._send, args=arguments, name="gpugrid-save", daemon=True
        ).start()
        if force:
            self._sending = None
            sending.result()

    def restore(self, default: Any) -> Any:
        self._await_last()
        self._begin()
        if not (last := self._last):
            return default
        pieces = self._context.send_each(Recall(self._index, name) for name in last.pieces)
        return loads(_recall(last, pieces))

    def _begin(self) -> None:
        if not self._attempt:
            begun: Begun = self._context.send(Begin(self._index, self._context.worker))
            self._attempt, self._last = begun.attempt, next(iter(begun.checkpoints), None)

    def _await_last(self) -> None:
        """A save that did not get through is only reported. A closed attempt's is an error."""
        if sending := self._sending:
            self._sending = None
            try:
                sending.result()
            except TransferFailed as error:
                self._warn(str(error))

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            print(f"a checkpoint was not saved: {reason}", file=sys.stderr)

    def _send(self, frames: Frames, stall_s: float, sending: Future[None]) -> None:
        try:
            self._begin()
            names: list[str] = []
            pieces = self._new_pieces(frames, names)
            if refusal := self._context.send_pieces(self._index, self._attempt, pieces):
                self._warn(refusal.reason)
            else:
                saved = Checkpoint(msgspec.msgpack.encode(_Index(sizes_of(frames))), tuple(names))
                self._context.send(Save(self._index, self._attempt, saved))
                self._last = saved
            now = time.monotonic()
            idle_s = None if self._every_s is not None else self._context.mean_idle_s()
            self._due_at = now + save_interval_s(stall_s, now - self._began, idle_s, self._every_s)
        except BaseException as error:
            sending.set_exception(error)
        else:
            sending.set_result(None)

    def _new_pieces(self, frames: Frames, names: list[str]) -> Iterator[memoryview]:
        """Those that the last save lacks. `names` gets the name of every piece."""
        held = set(self._last.pieces if self._last else ())
        for offset in range(0, sum(sizes_of(frames)), PIECE_BYTES):
            if self._has_ended:
                raise CancelledError
            # Joining bytes would hold the GIL, and so slow the function.
            parts = [np.frombuffer(p, np.uint8) for p in section(frames, offset, PIECE_BYTES)]
            piece = (np.concatenate(parts) if parts[1:] else parts[0]).data
            names.append(name := hashlib.sha256(piece).hexdigest())
            if name not in held:
                held.add(name)
                yield piece


_saver: ContextVar[Saver | None] = ContextVar("saver", default=None)


def write_pickle(saved: Checkpoint, recall: Callable[[str], bytes], stream: IO[bytes]) -> None:
    """Write a file from which `pickle.load` gives the state. Its classes are not needed here."""
    pickle.dump(_Pickled(_recall(saved, map(recall, saved.pieces))), stream, protocol=5)


@dataclass
class _Pickled:
    frames: Frames

    def __reduce__(self) -> tuple[Any, ...]:
        header, *buffers = map(pickle.PickleBuffer, self.frames)
        return partial(pickle.loads, buffers=buffers), (header,)


def _recall(saved: Checkpoint, pieces: Iterable[bytes]) -> Frames:
    index = msgspec.msgpack.decode(saved.index, type=_Index)
    if index.version > _VERSION:
        raise JobError("a newer gpugrid saved this checkpoint; upgrade this machine")
    *buffers, header = frames = [np.empty(size, np.uint8).data for size in index.sizes]
    for number, (name, data) in enumerate(zip(saved.pieces, pieces, strict=True)):
        if hashlib.sha256(piece := memoryview(data)).hexdigest() != name:
            raise JobError("its checkpoint is damaged; submit the job again")
        for part in section(frames, number * PIECE_BYTES, PIECE_BYTES):
            part[:], piece = piece[: part.nbytes], piece[part.nbytes :]
    return [header, *buffers]


def _frames_of(state: Any) -> Frames:
    try:
        header, *buffers = snapshot(state)
    except (pickle.PickleError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"the checkpoint cannot be pickled ({error}); save only plain values and arrays"
        ) from None
    # The pickle's length varies, so it goes last, where it moves no unchanged piece.
    if (size := sum(sizes_of(frames := [*buffers, header]))) > MOST_BYTES:
        raise InputError(
            f"the checkpoint takes {format_size(size)}, above the limit of"
            f" {format_size(MOST_BYTES)}; leave out what can be computed again"
        )
    return frames
