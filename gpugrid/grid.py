"""The Python interface."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from gpugrid import config
from gpugrid.client import log
from gpugrid.client.jobs.methods import JobMethods
from gpugrid.operations.correlate.methods import CorrelateMethods
from gpugrid.operations.fft.methods import FftMethods
from gpugrid.operations.filter.methods import FilterMethods
from gpugrid.operations.map.methods import MapMethods
from gpugrid.operations.search.methods import SearchMethods
from gpugrid.options import as_keywords, naming_keywords

if TYPE_CHECKING:
    from distributed import Client


class Grid(FftMethods, CorrelateMethods, FilterMethods, SearchMethods, MapMethods, JobMethods):
    """A pool of GPUs: the one at `scheduler`, the configured one, or else this machine's own.

    `scheduler` is an address, a Dask client, or ``"local"`` for this machine whatever is
    configured. `device` insists on ``"gpu"`` or ``"cpu"``. `require` and `rank` are expressions
    over a worker's facts, and `wait` bounds how long a job waits without a worker. With
    `isolate`, this machine's own grid runs tasks in a child process, where a crash is survived.

    `progress` turns the bar on or off; by default it shows on a terminal and in a notebook.
    `code_limit` is the most that your own modules may take when they travel to a pool.
    """

    @naming_keywords
    def __init__(
        self,
        scheduler: "str | Client | None" = None,
        *,
        device: str | None = None,
        require: str | None = None,
        rank: str | None = None,
        wait: str | float | None = None,
        config_file: str | os.PathLike[str] | None = None,
        isolate: bool = False,
        progress: bool | None = None,
        code_limit: int | str | None = None,
    ) -> None:
        client = scheduler if hasattr(scheduler, "scheduler_info") else None
        settings = config.load(
            Path(config_file) if config_file else None,
            scheduler=None if client else scheduler,
            device=device,
            require=require,
            rank=rank,
            wait=wait,
            code_limit=code_limit,
        )
        super().__init__(settings, isolate, client, progress)  # type: ignore[arg-type]


def _name_keywords(record: logging.LogRecord) -> bool:
    """The command line prints `with_flags`; every other handler has a caller in Python."""
    record.with_flags = record.getMessage()
    record.msg, record.args = as_keywords(record.getMessage()), ()
    return True


log.addFilter(_name_keywords)
