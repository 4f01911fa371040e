"""The scheduler's side of the grid. Stock Dask loads it with ``--preload`` and this name."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Scheduler


def dask_setup(scheduler: "Scheduler") -> None:
    from gpugrid.scheduler_plugins.setup import preload

    preload(scheduler)
