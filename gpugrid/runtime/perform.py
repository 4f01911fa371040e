"""Runs one task, and turns the failures that we expect into values."""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError

from gpugrid.data.files import NotVisible
from gpugrid.errors import GridError, JobError, WorkerCrashed
from gpugrid.runtime.context import Call, Context, Outcome


def perform(call: Call, context: Context, on_fault: Callable[[str], None]) -> Outcome:
    worker = context.worker
    value = error = None
    start = time.perf_counter()
    try:
        value = call(context)
    except (GridError, NotVisible) as failure:
        error = failure.with_traceback(None)
    except MemoryError as failure:
        error = JobError(
            f"{worker} ran out of memory ({failure}); pass a smaller --chunk,"
            " or --require a GPU with more vram"
        )
    except CancelledError:
        error = JobError("the job was cancelled")
    except Exception:
        if not (fault := context.engine.device.fault()):
            raise
        on_fault(fault)
        error = WorkerCrashed(f"a kernel broke the CUDA context on {worker} ({fault}); run again")
    seconds = time.perf_counter() - start
    return Outcome(value, error, worker, context.backend, seconds, *context.shares())
