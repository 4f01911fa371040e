"""Records what the attempts of a kept task send: logs, checkpoints, and one result."""

import contextlib
import hashlib
import io
import pickle
import time
from collections.abc import Callable, Collection
from typing import Any

from msgspec import Struct, msgpack

from gpugrid.data.frames import Frames, dumps
from gpugrid.data.transfer.server import PostedMessage
from gpugrid.errors import JobError
from gpugrid.protocol import attempts, jobs
from gpugrid.protocol.attempts import Begin, Begun, Checkpoint, Log, Piece, Recall, Save
from gpugrid.protocol.jobs import Finish, JobSpec, Payload, ResultPiece, StoredPart
from gpugrid.scheduler_plugins.jobs.database import DiskFull
from gpugrid.scheduler_plugins.jobs.records import decode_checkpoints
from gpugrid.scheduler_plugins.jobs.store import JobStore
from gpugrid.text import encodable
from gpugrid.units import MIB

SUPERSEDED = "this attempt has been superseded"
_MOST_LOG_BYTES = 64 * MIB  # of one attempt; a task caps its own logs well below this
_MOST_PROBLEM_CHARACTERS = 8000
_FULL_DISK_WAIT_S = 0.5
_MESSAGES = {
    (module.__name__, name): kind
    for module in (attempts, jobs)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Struct)
}


class _MessageReader(pickle.Unpickler):
    """Loads the protocol's messages and plain values, and so can run no one's code."""

    def find_class(self, module: str, name: str) -> Any:
        if kind := _MESSAGES.get((module, name)):
            return kind
        raise JobError(f"a task sent the head a {name}; install the same gpugrid on both")


class KeptTask:
    """A task of a kept job, from when it is given to Dask until it ends there.

    Dask runs it again after each eviction. Only the latest run is listened to.
    """

    def __init__(self, store: JobStore, job: int, spec: JobSpec, number: int) -> None:
        self._store, self._spec, self.job, self.number = store, spec, job, number
        self.on_save: Callable[[], object] = bool
        self.next_number: Callable[[], int | None] = lambda: None  # asked after each result
        self.worker: str | None = None  # that holds it now
        self.is_first = True  # Dask has the call of this task, not of one before it
        self.is_open = True  # until its result is recorded, or it is withdrawn
        self.runs_again = True  # until it is done, or has failed for the last time
        self._backend, self.sent_at = "cpu", 0.0
        self._run: str | None = None
        self._stale: set[str | None] = set()
        self._attempt: int | None = None
        self._has_begun = False
        self._log_bytes = self._result_bytes = 0
        self._result_pieces: set[str] = set()  # that have come ahead of their `Finish`

    def move_to(self, worker: str | None, backend: str = "cpu") -> None:
        """Called by the scheduler, before that worker hears of the task."""
        self._stale.add(self._run)
        self.worker, self._backend, self.sent_at = worker, backend, time.monotonic()

    def receive(self, message: PostedMessage) -> Frames:
        """Answer a run's message. While the disk is full, the run is kept waiting."""
        content = _MessageReader(io.BytesIO(message.frames[0]), buffers=message.frames[1:]).load()
        while True:
            try:
                return dumps(self._answer(content, message.attempt))
            except DiskFull as error:
                self._store.full = error
                time.sleep(_FULL_DISK_WAIT_S)

    def _answer(self, content: object, run: str) -> object:
        if isinstance(content, Piece | ResultPiece):
            return self._keep_piece(content, run)
        with self._store.lock:
            self._check(run, content.worker if isinstance(content, Begin) else self.worker)
            match content:
                case Begin():
                    # A log may have opened this attempt already.
                    attempt = self._attempt if self._attempt and not self._has_begun else None
                    begun = Begun(self.job, attempt or self._begin(), self._checkpoints())
                    self._has_begun = True
                    return begun
                case Log():
                    self._log(content)
                case Save():
                    self._save(content.checkpoint)
                case Recall() if content.piece in self._store.held(self.job, self.number):
                    return b"".join(self._store.read(content.piece) or ())
                case Finish():
                    self.finish(content)
                    return self._go_on()
                case _:
                    raise JobError(f"the head cannot answer this {type(content).__name__}")
        return None

    def _check(self, run: str, worker: str | None) -> None:
        is_wanted = self.is_open and not self._store.job(self.job).ended
        is_current = run not in self._stale and (self.is_first or run == self._run)
        if not (is_wanted and is_current and self.worker and worker == self.worker):
            raise JobError(SUPERSEDED)
        if run != self._run:
            self._stale.add(self._run)
            self._run = run
            self._reset()

    def _reset(self) -> None:
        self._attempt, self._has_begun, self._log_bytes, self._result_bytes = None, False, 0, 0
        self._result_pieces = set()
        if self._store.held(self.job, self.number):  # perhaps half of an evicted attempt's save
            with self._store.transaction():
                self._release_unused()

    def _go_on(self) -> int | None:
        """Stand for another task from now on, if the driver has one for this run."""
        self.is_first = False
        if (number := self.next_number()) is not None:
            self.number, self.is_open, self.runs_again = number, True, True
            with contextlib.suppress(DiskFull):  # the result must not be recorded again
                self._reset()
        return number

    def _begin(self) -> int:
        with self._store.transaction(flush=False):
            self._set(attempts=(attempt := self._get("attempts") + 1), worker=self.worker)
        self._attempt = attempt
        return int(attempt)

    def _log(self, log: Log) -> None:
        row = self.job, self.number, self._attempt or self._begin(), log.name, log.data
        if self._log_bytes < _MOST_LOG_BYTES:
            with self._store.transaction(flush=False):
                self._store.query("INSERT INTO logs VALUES (NULL, ?, ?, ?, ?, ?)", *row)
                self._store.add(self.job, size=len(log.data))
            self._log_bytes += len(log.data)

    def _keep_piece(self, piece: Piece | ResultPiece, run: str) -> StoredPart | None:
        store, part = (
            self._store,
            StoredPart(hashlib.sha256(piece.data).hexdigest(), len(piece.data)),
        )
        with store.lock:
            self._check(run, self.worker)
            # A result is taken beyond the quota, so that work which has started is not lost.
            if isinstance(piece, Piece):
                if excess := store.over_quota(store.job(self.job).user, part.size):
                    raise JobError(f"the checkpoint does not fit on the head: {excess}")
            elif self._result_bytes + part.size > store.quota_bytes:
                raise JobError("the result is larger than the whole [head] quota; return less")
            else:
                self._result_pieces.add(part.name)
            store.hold(self.job, self.number, part.name, part.size)
        try:
            store.blobs.put(piece.data)
        except JobError as error:
            raise DiskFull(str(error)) from None
        self._result_bytes += part.size * isinstance(piece, ResultPiece)
        return part if isinstance(piece, ResultPiece) else None

    def _save(self, checkpoint: Checkpoint) -> None:
        store, kept = self._store, (checkpoint, *self._checkpoints()[:1])
        if not store.held(self.job, self.number).keys() >= set(checkpoint.pieces):
            raise JobError("a checkpoint names pieces that the head lacks; run the task again")
        with store.transaction():
            self._replace("checkpoints", msgpack.encode(kept))
            self._replace("result", None)  # of an attempt that failed
            # A function's last save may still be on its way when the function returns.
            self._release_unused(but=self._result_pieces)
        self.on_save()

    def finish(self, finish: Finish) -> None:
        """Record the result, or the failure. A failed task keeps its checkpoints."""
        store, spec, has_failed = self._store, self._spec, finish.problem is not None
        with store.transaction():
            failures = self._get("failures") + has_failed
            state = "done" if not has_failed else "failed" if failures > spec.retries else "waiting"
            problem = finish.problem and encodable(finish.problem[:_MOST_PROBLEM_CHARACTERS])
            self._set(state=state, failures=failures, seconds=finish.seconds, problem=problem)
            self._set(backend=self._backend)
            if self._attempt is None:
                self._set(attempts=self._get("attempts") + 1, worker=self.worker or "")
            self._replace("result", finish.result and msgpack.encode(finish.result))
            if not has_failed:
                self._replace("checkpoints", None)
            self._release_unused()
            if state != "waiting":
                job = store.add(self.job, seconds=finish.seconds, **{state: 1})
                is_hopeless = spec.max_fails is not None and job.failed > spec.max_fails
                if is_hopeless or job.done + job.failed == job.count:
                    store.end(self.job, "failed" if job.failed else "done")
        self.is_open, self.runs_again = False, state == "waiting"

    def _release_unused(self, but: Collection[str] = ()) -> None:
        """Let go of the files that neither the task's result nor its checkpoints name."""
        if held := self._store.held(self.job, self.number).keys():
            result = msgpack.decode(stored, type=Payload) if (stored := self._get("result")) else []
            used = {part.name for frame in result for part in frame if isinstance(part, StoredPart)}
            used.update(piece for each in self._checkpoints() for piece in each.pieces)
            self._store.release(self.job, self.number, held - used.union(but))

    def _checkpoints(self) -> tuple[Checkpoint, ...]:
        return decode_checkpoints(self._get("checkpoints"))

    def _get(self, column: str) -> Any:
        query = f"SELECT {column} FROM tasks WHERE job = ? AND number = ?"
        return self._store.query(query, self.job, self.number)[0][0]

    def _set(self, **columns: object) -> None:
        changes = ", ".join(f"{name} = ?" for name in columns)
        statement = f"UPDATE tasks SET {changes} WHERE job = ? AND number = ?"
        self._store.query(statement, *columns.values(), self.job, self.number)

    def _replace(self, column: str, data: Any) -> None:
        """As `_set`, for a column whose bytes count against the quota."""
        self._store.add(self.job, size=len(data or b"") - (self._get(f"length({column})") or 0))
        self._set(**{column: data or None})
