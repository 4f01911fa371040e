"""Turns the idle GPUs on a lab's desks into a Dask cluster.

The names in ``__all__`` are the public interface. Submodules are internal.
"""

from gpugrid.errors import GridError, InputError, JobError

TYPE_CHECKING = False  # `gpugrid pause` has no time to import typing
if TYPE_CHECKING:
    from typing import Any

    from gpugrid.client.connecting import dask_client
    from gpugrid.client.jobs.handle import Job
    from gpugrid.grid import Grid
    from gpugrid.operations.common.reading import read
    from gpugrid.operations.map.checkpoints import checkpoint, restore
    from gpugrid.operations.map.task_error import TaskError

__all__ = [
    "Grid",
    "GridError",
    "InputError",
    "Job",
    "JobError",
    "TaskError",
    "checkpoint",
    "dask_client",
    "read",
    "restore",
]

# Loaded late, so that `gpugrid pause` loads neither Dask nor NumPy.
_MODULES = {
    "Grid": "grid",
    "Job": "client.jobs.handle",
    "TaskError": "operations.map.task_error",
    "checkpoint": "operations.map.checkpoints",
    "restore": "operations.map.checkpoints",
    "dask_client": "client.connecting",
    "read": "operations.common.reading",
}


def __getattr__(name: str) -> "Any":
    import importlib

    if name not in _MODULES:
        raise AttributeError(f"module 'gpugrid' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gpugrid.{_MODULES[name]}"), name)
