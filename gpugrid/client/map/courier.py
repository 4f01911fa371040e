"""Gets a job's function and common arguments to each worker, the large ones only once."""

import contextlib
from typing import Any

from gpugrid.client.map.packing import seal
from gpugrid.client.map.pickling import Pickler
from gpugrid.client.session import Session
from gpugrid.errors import JobError
from gpugrid.ops.map.parcel import Sealed
from gpugrid.ops.map.program import Program
from gpugrid.units import KIB

_SMALL_BYTES = 128 * KIB


class Courier:
    def __init__(self, session: Session, program: Program) -> None:
        self._session = session
        self.pickler = None if session.in_process else Pickler()
        self._program = program = seal(program, self.pickler) if self.pickler else program
        code_bytes = len(program.function.data) if isinstance(program.function, Sealed) else 0
        self._is_large = bool(self.pickler) and code_bytes + program.shared.nbytes > _SMALL_BYTES
        self._is_missed = session.backend is not None
        self._scattered: Any = None

    def for_next_task(self) -> Program | str | None:
        if not self._is_large or self._is_missed:
            self._is_missed = False
            return self._program
        if self._session.backend:  # the embedded grid's one worker has had it
            return None
        if not self._scattered or self._scattered.status != "finished":
            self._scattered = None
            with contextlib.suppress(OSError, JobError):
                client = self._session.client
                [self._scattered] = client.scatter([self._program], hash=False, direct=False)
        return str(self._scattered.key) if self._scattered else self._program

    def was_missed(self) -> None:
        """A worker could not get it, so it rides in the next task."""
        self._is_missed = True

    def close(self) -> None:
        self._scattered = None
