"""Turns the idle GPUs on a lab's desks into a Dask cluster.

The names in ``__all__`` are the public interface. Submodules are internal.
"""

from typing import TYPE_CHECKING, Any

from gpugrid.errors import GridError, InputError, JobError

if TYPE_CHECKING:
    from gpugrid.client.grid import Grid
    from gpugrid.client.map.task_error import TaskError

__all__ = ["Grid", "GridError", "InputError", "JobError", "TaskError"]


def __getattr__(name: str) -> Any:
    # Late, so that `gpugrid pause` loads neither Dask nor NumPy.
    if name == "Grid":
        from gpugrid.client.grid import Grid

        return Grid
    if name == "TaskError":
        from gpugrid.client.map.task_error import TaskError

        return TaskError
    raise AttributeError(f"module 'gpugrid' has no attribute {name!r}")
