"""Gets a job's function and common arguments to each worker, the large ones only once."""

import time
from typing import Any

from gpugrid.client.executors.remote import Session
from gpugrid.operations.map.array_tree import Sealed
from gpugrid.operations.map.packing import seal
from gpugrid.operations.map.pickling import Pickler
from gpugrid.operations.map.program import Program
from gpugrid.units import KIB

_SMALL_BYTES = 128 * KIB
_RETRY_S = 60.0


class Courier:
    def __init__(self, session: Session, program: Program) -> None:
        self._session = session
        self.pickler = None if session.in_process else Pickler()
        self._program = program = seal(program, self.pickler) if self.pickler else program
        code_bytes = len(program.function.data) if isinstance(program.function, Sealed) else 0
        self._is_large = bool(self.pickler) and code_bytes + program.shared.nbytes > _SMALL_BYTES
        self._is_missed = session.backend is not None
        self._scattered: Any = None
        self._retry_at = 0.0

    def for_next_task(self) -> Program | str | None:
        if not self._is_large or self._is_missed:
            self._is_missed = False
            return self._program
        if self._session.backend:  # the embedded grid's one worker has had it
            return None
        if self._scattered and self._scattered.status != "finished":  # the scheduler restarted
            self._scattered = None
        if not self._scattered and time.monotonic() >= self._retry_at:
            try:
                client = self._session.client
                [self._scattered] = client.scatter([self._program], hash=False, direct=False)
            except Exception:  # whatever the cause, riding in each task works
                self._retry_at = time.monotonic() + _RETRY_S
        return str(self._scattered.key) if self._scattered else self._program

    def was_missed(self) -> None:
        """A worker could not get it, so it rides in the next task."""
        self._is_missed = True

    def close(self) -> None:
        self._scattered = None
