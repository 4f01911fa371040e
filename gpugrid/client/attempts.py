"""The home of an attached job's tasks: it numbers their attempts and keeps their checkpoints."""

import hashlib
import shutil
import tempfile
import threading
from collections import Counter
from pathlib import Path

from gpugrid.errors import JobError
from gpugrid.protocol.attempts import Begin, Begun, Checkpoint, Piece, Recall, Save, TaskMessage

_KEPT = 2


class AttemptBook:
    """Answers running tasks, from any thread. Checkpoints lie in a temporary folder."""

    def __init__(self, job: int = 0) -> None:
        self.job = job
        self.attempts: Counter[int] = Counter()  # by task
        self.checkpoints: dict[int, tuple[Checkpoint, ...]] = {}  # newest first
        self._over: set[int] = set()
        self._lock = threading.RLock()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._is_closed = False

    def answer(self, message: TaskMessage) -> Begun | bytes | None:
        """Raises JobError for an attempt that another has replaced. A log is only checked."""
        task = message.task
        with self._lock:
            is_stale = getattr(message, "attempt", self.attempts[task]) != self.attempts[task]
            if is_stale or self._is_closed or task in self._over:
                raise JobError(f"this attempt of task {task} is no longer wanted")
            try:
                match message:
                    case Begin():
                        self.attempts[task] += 1
                        return Begun(self.job, self.attempts[task], self.checkpoints.get(task, ()))
                    case Recall():
                        return self.recall(task, message.piece)
                    case Piece():
                        (folder := self._folder(task)).mkdir(exist_ok=True)
                        (folder / hashlib.sha256(message.data).hexdigest()).write_bytes(
                            message.data
                        )
                    case Save():
                        self._save(task, message.checkpoint)
            except OSError as error:
                raise JobError(
                    f"cannot keep a checkpoint in {tempfile.gettempdir()} ({error.strerror});"
                    " make room there, set TMPDIR, or pass --detach"
                ) from None
        return None

    def recall(self, task: int, piece: str) -> bytes:
        return (self._folder(task) / Path(piece).name).read_bytes()

    def finish(self, task: int) -> None:
        """The task needs its checkpoints no more."""
        with self._lock:
            self._over.add(task)
            if self.checkpoints.pop(task, None):
                shutil.rmtree(self._folder(task), ignore_errors=True)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._scratch:
                self._scratch.cleanup()

    def _save(self, task: int, checkpoint: Checkpoint) -> None:
        kept = self.checkpoints[task] = (checkpoint, *self.checkpoints.get(task, ()))[:_KEPT]
        needed = {piece for each in kept for piece in each.pieces}
        for file in self._folder(task).glob("*"):
            if file.name not in needed:
                file.unlink()

    def _folder(self, task: int) -> Path:
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="gpugrid-checkpoints-")
        return Path(self._scratch.name, str(task))
