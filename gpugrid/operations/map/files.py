"""A map from .npy files to a folder."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpugrid.client.job import Job
from gpugrid.errors import JobError
from gpugrid.operations.map.folder import Folder
from gpugrid.operations.map.operation import MapRun
from gpugrid.operations.map.options import MapOptions
from gpugrid.operations.map.packing import NpyPath
from gpugrid.operations.map.program import Program
from gpugrid.operations.map.task_error import TaskError
from gpugrid.operations.map.trace import Trace

_MOST_TRACEBACKS = 3


def save_results(
    job: Job,
    program: Program,
    inputs: Sequence[str],
    folder: Folder,
    options: MapOptions,
    trace: Trace | None,
    say: Callable[[str], None],
) -> int:
    """Returns how many inputs failed, or raises at the first if the options say so."""
    paths = [NpyPath(inputs[position]) for position in folder.wanted]
    run = MapRun(job, program, paths, replace(options, errors="return"))
    failed = 0
    with contextlib.closing(run.results(trace)) as results:
        for number, result in enumerate(results):
            position = folder.wanted[number]
            if isinstance(result, TaskError):
                problem = str(result).replace(f"input {number}", f"input {position}", 1)
                for line in result.traceback.splitlines() if failed < _MOST_TRACEBACKS else ():
                    say(line)
            elif problem := folder.save(position, result):
                problem = f"input {position} ({inputs[position]}): {problem}"
            else:
                continue
            if options.errors == "raise":
                raise JobError(problem)
            failed += 1
            say(problem)
    job.summary.details["failed"] = failed
    return failed
