"""What every `submit` command does around its job: connect, show progress, sum up."""

import contextlib
import gc
import json
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from gpugrid.config import Settings
from gpugrid.flags import print_json, say

if TYPE_CHECKING:
    from gpugrid.client.job import Job


@contextlib.contextmanager
def open_job(
    settings: Settings, kind: str, total_bytes: int | None, isolate: bool = False
) -> Iterator["Job"]:
    """A job, not yet entered, on the configured or embedded grid."""
    from gpugrid.client.executors.remote import open_session
    from gpugrid.client.job import Job, Placement

    placement = Placement.of(settings)
    with contextlib.closing(open_session(settings.scheduler, settings, isolate)) as session:
        # A full collection over all that Dask and CuPy have loaded would stall a live stream.
        gc.freeze()
        sys.setswitchinterval(0.001)
        with _progress(total_bytes) as on_progress:
            yield Job(session, kind, placement, on_progress)


def report(job: "Job", as_json: bool, stdout_is_taken: bool = False) -> None:
    from gpugrid.client.summary import describe

    summary = job.summary.as_dict()
    if not as_json:
        for line in describe(summary):
            say(line)
    elif stdout_is_taken:
        say(json.dumps(summary))
    else:
        print_json(summary)


@contextlib.contextmanager
def _progress(total_bytes: int | None) -> Iterator[Callable[[int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn() if total_bytes else progress.TimeElapsedColumn(),
        progress.TextColumn("left" if total_bytes else ""),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=5,
    ) as bar:
        task = bar.add_task("", total=total_bytes)
        yield lambda done: bar.update(task, completed=done)
