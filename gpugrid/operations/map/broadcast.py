"""Gets a job's function and common arguments to each worker, the large ones only once."""

from gpugrid.client.executors.base import Executor
from gpugrid.operations.map.array_tree import Pickled
from gpugrid.operations.map.packing import pickled_program
from gpugrid.operations.map.pickling import Pickler
from gpugrid.operations.map.program import Program
from gpugrid.units import KIB

_SMALL_BYTES = 128 * KIB


class Broadcast:
    """Decides for each task whether the program rides in it, or is kept for the worker."""

    def __init__(self, executor: Executor, program: Program) -> None:
        self._executor = executor
        self.pickler = None if executor.shares_memory else Pickler()
        self.program = program = pickled_program(program, self.pickler) if self.pickler else program
        code_bytes = len(program.function.data) if isinstance(program.function, Pickled) else 0
        self._is_large = bool(self.pickler) and code_bytes + program.shared.nbytes > _SMALL_BYTES
        self._is_missed = not executor.is_remote

    def for_next_task(self) -> Program | str | None:
        if not self._is_large or self._is_missed:
            self._is_missed = False
            return self.program
        if not self._executor.is_remote:  # its one worker has had it
            return None
        return self._executor.store(self.program) or self.program

    def was_missed(self) -> None:
        """A worker could not get it, so it rides in the next task."""
        self._is_missed = True
