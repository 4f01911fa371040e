"""Tasks that a worker unpickles on their own.

Dask unpickles a task as part of the worker's stream, so one that needs a missing module closes
the worker. That looks like a cut connection, and the task would go on to close every other.
"""

from pickle import PickleBuffer
from typing import Any, NoReturn

from dask.task_spec import Task
from distributed.protocol import pickle

from gpugrid.units import KIB


class SafeTask:
    """Unpickles as `task`, or else as a task that raises what went wrong."""

    def __init__(self, task: Any) -> None:
        self._task = task

    def __reduce__(self) -> tuple[Any, ...]:
        buffers: list[PickleBuffer] = []
        header = pickle.dumps(self._task, buffer_callback=buffers.append)
        # A frame of its own saves a copy, but costs more than copying a small one.
        packed = PickleBuffer(header) if len(header) > 64 * KIB else header
        return _load_task, (self._task.key, packed, buffers)


def _load_task(key: Any, header: Any, buffers: list[Any]) -> Any:
    try:
        return pickle.loads(header, buffers=buffers)
    except Exception as error:
        error.add_note("A worker could not load this task; install the same packages there.")
        return Task(key, _throw, error)


def _throw(error: Exception) -> NoReturn:
    raise error
