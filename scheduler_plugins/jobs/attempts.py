"""Records what the attempts of a detached task send: logs, checkpoints, and one result."""

import hashlib
import time
import zlib
from collections import deque
from collections.abc import Callable, Collection, Sequence
from pickle import PickleBuffer
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from gpugrid.data import records
from gpugrid.data.frames import Frames, dumps
from gpugrid.data.transfer.server import PostedMessage
from gpugrid.errors import JobError
from gpugrid.jobs.ledger import (
    Decision,
    Entry,
    Event,
    Failed,
    Instruction,
    Ledger,
    Lost,
    Placed,
    Spoke,
    Started,
    Succeeded,
)
from gpugrid.protocol.attempts import (
    Begin,
    Begun,
    Checkpoint,
    Deadline,
    Log,
    NotSaved,
    Piece,
    Pulse,
    Recall,
    Save,
    Start,
)
from gpugrid.protocol.jobs import (
    Finish,
    FromTask,
    MayUse,
    Payload,
    ResultPiece,
    RunningTask,
    StoredPart,
)
from gpugrid.protocol.roles import Peer
from gpugrid.protocol.tasks import Demands, Lender
from gpugrid.scheduler_plugins.jobs.database import DiskFull
from gpugrid.scheduler_plugins.jobs.live import Feed, LiveAttempt
from gpugrid.scheduler_plugins.jobs.records import decode_checkpoints
from gpugrid.scheduler_plugins.jobs.store import JobStore
from gpugrid.scheduler_plugins.jobs.votes import Voting
from gpugrid.text import encodable
from gpugrid.units import MIB

_MOST_LOG_BYTES = 64 * MIB  # of one attempt; a task caps its own logs well below this
_MOST_PROBLEM_CHARACTERS = 8000
_FULL_DISK_WAIT_S = 0.5


class DetachedTask:
    """A task of a detached job, from when it is given to Dask until it ends there.

    Dask runs it again after each eviction. The job's ledger, which the store's lock guards, says
    which run is listened to.
    """

    def __init__(self, store: JobStore, job: int, ledger: Ledger, number: int) -> None:
        self._store, self._ledger, self.job = store, ledger, job
        self.home_system, self.is_abroad = "", False  # its submitter's; its worker has another
        self.on_save: Callable[[], object] = bool
        self.next_number: Callable[[], int | None] = lambda: None  # asked after each result
        self.pulse_s: Callable[[], float] = lambda: 1.0
        self.lenders: Callable[[str], Sequence[Lender]] = lambda worker: ()
        self.may_use: Callable[[MayUse], bool] = lambda asked: False
        self._is_first = True  # Dask has the call of this task, not of one before it
        self._backend, self.sent_at, self.is_placed = "cpu", 0.0, False
        self._moves: deque[Placed | Lost] = deque()
        self.is_open = True  # until its outcome is recorded, or it is withdrawn
        self._log_bytes = self._result_bytes = 0
        self._result_pieces: set[str] = set()  # that have come ahead of their `Finish`
        self._stand_for(number)

    def moved(self, event: Placed | Lost, backend: str = "cpu") -> None:
        """For the scheduler's loop, which waits for no lock. It is ahead of the worker."""
        self._moves.append(event)
        self._backend, self.sent_at = backend, time.monotonic()
        self.is_placed = isinstance(event, Placed)

    def may_start_again(self) -> bool:
        is_free = (job := self._store.jobs.get(self.job)) and not job.held
        return bool(self.is_open and self._is_first and is_free and not self._store.damage)

    def is_wanted(self) -> bool:
        while self._moves and self.is_open:
            self._ledger.handle(self.number, self._moves.popleft())
        return self.is_open and not self._store.job(self.job).ended

    def is_running(self) -> bool:
        return self.is_wanted() and self._ledger[self.number].run is not None

    def describe(self) -> RunningTask:
        entry, live, now = self._ledger[self.number], self.live, time.monotonic()
        (saved_at,) = self._get("saved_at")
        return RunningTask(
            task=self.number,
            attempt=entry.attempts if entry.state == "running" else 0,
            worker=entry.worker,
            seconds=now - live.began_at,
            last_line=live.last_line(),
            last_line_age_s=live.logged_at and now - live.logged_at,
            last_save_age_s=saved_at and max(time.time() - saved_at, 0.0),
            note=live.note,
            usage=live.usage,
            last_log=live.last_log,
        )

    def open_feed(self, attempt: int, name: str, known: bytes) -> None:
        if attempt == self._ledger[self.number].attempts:
            self.live.feeds[name] = Feed(known)

    def close(self) -> None:
        """Listen no more. The store has all that the ledger knew of the task, but its demands."""
        if self.is_open:
            self.is_open = False
            self._ledger.handle(self.number, Lost())
            if not self._ledger[self.number].demands:
                del self._ledger.entries[self.number]

    def receive(self, message: PostedMessage) -> Frames:
        """Answer a run's message. While the disk is full, the run is kept waiting."""
        content = records.loads(message.frames, FromTask)
        while True:
            try:
                return dumps(self._answer(content, message.attempt, message.sender))
            except DiskFull as error:
                self._store.full = error
                time.sleep(_FULL_DISK_WAIT_S)

    def _stand_for(self, number: int) -> None:
        self.number, self.is_open, self.live = number, True, LiveAttempt()
        attempts, failures, self.revision, votes = self._get("attempts, failures, revision, ballot")
        entry = self._ledger.entries.setdefault(number, Entry("waiting", attempts, failures))
        self._voting = None
        if self._store.job(self.job).verification:
            self._voting = Voting(self._store, self.job, number, votes)
            if self._voting.barred or entry.demands:
                demands = replace(entry.demands or Demands(), barred=self._voting.barred)
                self._ledger.entries[number] = replace(entry, demands=demands)
        self.runs_again = True  # until it is done, or has failed for the last time

    def _answer(self, content: FromTask, run: str, sender: Peer) -> object:
        if isinstance(content, MayUse):
            return self.may_use(content)
        if isinstance(content, Piece | ResultPiece):
            return self._keep_piece(content, run)
        if isinstance(content, Recall):
            return self._recall(content.piece, run)
        if isinstance(content, Finish) and content.problem and self.is_abroad:
            content = replace(content, cause=content.cause or "system")
        has_cause = isinstance(content, Finish) and content.cause
        lenders = self.lenders(self._ledger[self.number].worker) if has_cause else ()
        with self._store.lock:
            if isinstance(content, Start):
                self._start(content.worker, run, sender)
                return None
            if isinstance(content, Finish):
                return self._go_on(self.finish(content, run, lenders), run)
            attempt = self._hear(Spoke(run, isinstance(content, Begin)))
            match content:
                case Begin():
                    return self._begun(attempt)
                case Pulse():
                    return self.live.pulse(content)
                case Deadline(seconds, problem):
                    self.live.overdue_at = time.monotonic() + seconds
                    self.live.overdue_problem = problem
                case Log():
                    self._log(content, attempt)
                case Save():
                    self._save(content.checkpoint)
                case _:
                    raise JobError(f"the head cannot answer this {type(content).__name__}")
        return None

    def _begun(self, attempt: int) -> Begun:
        # A check is to look like a task's first run.
        attempt -= self._voting.ballot.attempts if self._voting else 0
        saves = (replace(each, makers=frozenset()) for each in self._usable_saves())
        may_move = not self._ledger[self.number].moved_for
        return Begun(self.job, attempt, tuple(saves), self.pulse_s(), may_move)

    def _decide(self, event: Event) -> Decision:
        if self.is_wanted():
            decision = self._ledger.decide(self.number, event)
            if decision.instruction is not Instruction.REFUSE:
                return decision
        raise JobError("this attempt has been superseded")

    def _start(self, worker: str, run: str, sender: Peer) -> None:
        """The room that there was when Dask was given the task may have gone since."""
        decision = self._decide(Started(run, worker))
        if not sender.is_member and sender.name != decision.entry.owner:
            raise JobError("the task is another lender's")
        if not self.may_start_again() or self._store.shortage(self._store.job(self.job).user):
            self.close()
            raise JobError("the task is to start later")
        self._ledger.apply(decision)
        self.live = LiveAttempt()

    def _hear(self, event: Spoke) -> int:
        """Returns the number of the attempt that it belongs to."""
        entry = (decision := self._decide(event)).entry
        if decision.instruction is Instruction.OPEN_ATTEMPT:
            with self._store.transaction(flush=False):
                self._set(attempts=entry.attempts, worker=entry.worker, ran=self.revision)
                self._release_unused()  # perhaps half of an evicted attempt's save
            self._log_bytes, self._result_bytes, self._result_pieces = 0, 0, set()
            self.live.feeds.clear()
        self._ledger.apply(decision)
        return entry.attempts

    def _go_on(self, last: Entry, run: str) -> tuple[int, Begun | None] | None:
        """Stand for another task from now on, if the driver has one for this run."""
        self._is_first = False
        if (number := self.next_number()) is None:
            return None
        self._stand_for(number)
        self._ledger.handle(number, Placed(last.worker, last.owner))
        self._ledger.handle(number, Started(run, last.worker))
        try:
            return number, self._begun(self._hear(Spoke(run, begins=True)))
        except DiskFull:  # or `receive` would take the last task's result for this one's too
            return number, None

    def _log(self, log: Log, attempt: int) -> None:
        row = self.job, self.number, attempt, log.name, log.data
        if self._log_bytes < _MOST_LOG_BYTES:
            with self._store.transaction(flush=False):
                self._store.query("INSERT INTO logs VALUES (NULL, ?, ?, ?, ?, ?)", *row)
                [(id,)] = self._store.query("SELECT last_insert_rowid()")
                self._store.add(self.job, size=len(log.data))
            self._log_bytes += len(log.data)
            self.live.log(id, log.data)

    def _keep_piece(self, piece: Piece | ResultPiece, run: str) -> StoredPart | NotSaved | None:
        store = self._store
        part = StoredPart(hashlib.sha256(piece.data).hexdigest(), len(piece.data))
        with store.lock:
            self._hear(Spoke(run))
            # A result is taken beyond the quota, so that work which has started is not lost.
            if isinstance(piece, Piece):
                if shortage := store.shortage(store.job(self.job).user, part.size):
                    return self._drop_save(f"it does not fit on the head: {shortage}")
            elif self._result_bytes + part.size > store.quota_bytes:
                raise JobError("the result is larger than the whole [head] quota; return less")
            else:
                self._result_pieces.add(part.name)
            store.hold(self.job, self.number, part.name, part.size)
        try:
            store.blobs.put(piece.data)
        except JobError as error:
            raise DiskFull(str(error)) from None
        with store.lock:
            self._result_bytes += part.size * isinstance(piece, ResultPiece)
            store.drop_unheld([part.name])  # its save may have been dropped meanwhile
        return part if isinstance(piece, ResultPiece) else None

    def _recall(self, piece: str, run: str) -> PickleBuffer:
        """The piece is checked without the lock, which every job needs, and is not copied."""
        with self._store.lock:
            self._hear(Spoke(run))
            if piece not in self._store.held(self.job, self.number):
                raise JobError("the task has saved no such piece")
        return PickleBuffer(self._store.read_piece(piece))

    def _drop_save(self, reason: str) -> NotSaved:
        with self._store.transaction(flush=False):
            self._release_unused(but=self._result_pieces)
            self._store.update(self.job, hint=f"a checkpoint was not saved: {reason}")
        return NotSaved(reason)

    def _save(self, checkpoint: Checkpoint) -> None:
        store, saves, own = self._store, self._checkpoints(), self._usable_saves()
        if self._voting:
            makers = self._voting.makers(saves, self._ledger[self.number].owner)
            checkpoint = replace(checkpoint, makers=makers)
        kept = checkpoint, *own[:1], *(each for each in saves if each not in own)
        if not store.held(self.job, self.number).keys() >= set(checkpoint.pieces):
            raise JobError("a checkpoint names pieces that the head lacks; run the task again")
        with store.transaction():
            self._write(checkpoints=msgpack.encode(kept), result=None)  # that of a failed attempt
            self._set(saved_at=time.time())
            # A function's last save may still be on its way when the function returns.
            self._release_unused(but=self._result_pieces)
        self.on_save()

    def finish(
        self, finish: Finish, run: str | None = None, lenders: Sequence[Lender] = ()
    ) -> Entry:
        """Record the result, or the failure. A failed task keeps its checkpoints."""
        store, ledger = self._store, self._ledger
        ledger.failed = store.job(self.job).failed  # which `job retry` changes too
        failure = Failed(run, finish.cause, ledger[self.number].worker, lenders)
        decision = self._decide(Succeeded(run) if finish.problem is None else failure)
        entry, problem = decision.entry, finish.problem
        problem = problem and encodable(problem[:_MOST_PROBLEM_CHARACTERS])
        seconds, saves = self._get("seconds, checkpoints")
        named = {x for frame in finish.result or () for x in frame if isinstance(x, StoredPart)}
        if (
            named
            and not {(x.name, x.size) for x in named} <= store.held(self.job, self.number).items()
        ):
            raise JobError("a result names pieces that were not sent; run the task again")
        with store.transaction():
            if self._voting and entry.state == "done":
                made = finish.result or [], decode_checkpoints(saves), entry.owner, entry.attempts
                self._set(ballot=self._voting.cast(*made))
            self._write(
                result=msgpack.encode(finish.result) if finish.result else None,
                checkpoints=None if entry.state == "done" else saves,
                state=entry.state,
                attempts=entry.attempts,
                failures=entry.failures,
                worker=entry.worker,
                backend=self._backend,
                seconds=seconds + finish.seconds,
                problem=problem,
                ran=self.revision,
            )
            self._release_unused()
            if decision.instruction is Instruction.MOVE and finish.cause == "environment":
                store.update(self.job, hint=f"{problem}; other machines take over")
            if entry.state != "waiting":
                store.add(self.job, seconds=finish.seconds, **{entry.state: 1})
                store.end_if_over(self.job)
                if decision.instruction is Instruction.STOP_JOB:
                    store.end(self.job, "failed")
        ledger.apply(decision)
        self.runs_again = entry.state == "waiting"
        self.close()
        return entry

    def _release_unused(self, but: Collection[str] = ()) -> None:
        """Let go of the files that neither the task's result nor its checkpoints name."""
        if held := self._store.held(self.job, self.number).keys():
            stored, saves = self._get("result, checkpoints")
            result = msgpack.decode(stored, type=Payload) if stored else []
            used = {part.name for frame in result for part in frame if isinstance(part, StoredPart)}
            used.update(piece for each in decode_checkpoints(saves) for piece in each.pieces)
            self._store.release(self.job, self.number, held - used.union(but))

    def _checkpoints(self) -> tuple[Checkpoint, ...]:
        return decode_checkpoints(*self._get("checkpoints"))

    def _usable_saves(self) -> tuple[Checkpoint, ...]:
        saves, owner = self._checkpoints(), self._ledger[self.number].owner
        return self._voting.usable(saves, owner) if self._voting else saves

    def _get(self, columns: str) -> Any:
        query = f"SELECT {columns} FROM tasks WHERE job = ? AND number = ?"
        return self._store.query(query, self.job, self.number)[0]

    def _set(self, **columns: object) -> None:
        changes = ", ".join(f"{name} = ?" for name in columns)
        statement = f"UPDATE tasks SET {changes} WHERE job = ? AND number = ?"
        self._store.query(statement, *columns.values(), self.job, self.number)

    def _write(self, result: bytes | None, checkpoints: bytes | None, **others: object) -> None:
        """As `_set`, with the two columns whose bytes count against the quota."""
        (before,) = self._get("ifnull(length(result), 0) + ifnull(length(checkpoints), 0)")
        self._store.add(self.job, size=len(result or b"") + len(checkpoints or b"") - before)
        self._set(
            result=result, crc=result and zlib.crc32(result), checkpoints=checkpoints, **others
        )
