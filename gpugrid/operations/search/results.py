"""A whole search: run into an array, a file or standard output, then summed up."""

import contextlib
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpugrid.client.executors.remote import log
from gpugrid.client.job import Job
from gpugrid.data.files import FileSource
from gpugrid.data.output_file import OutputFile
from gpugrid.errors import InputError, JobError
from gpugrid.operations.search.arrays import NpyWriter, offsets_of
from gpugrid.operations.search.operation import Batch, SearchRun
from gpugrid.operations.search.plan import Plan
from gpugrid.operations.search.task import Hits
from gpugrid.readers.process import ProcessMemory
from gpugrid.readers.salvage import PAGE_BYTES
from gpugrid.units import format_size


class Incomplete(JobError):
    """Part of the input could not be read. `result` is what the rest gave, if it was collected."""

    result: NDArray[np.int64] | int | None = None


def collect(job: Job, plan: Plan, send_memory: bool) -> NDArray[np.int64] | int:
    if isinstance(plan.source, ProcessMemory) and not (send_memory or job.session.in_process):
        raise InputError(
            "this would send a process's memory to other machines;"
            " use Grid('local'), or pass send_memory=True"
        )
    hits: list[Hits] = []
    run = SearchRun(job, plan, keeps_all=True)
    error = deliver(job, plan, run, lambda batch: hits.extend(batch.hits))
    result = run.count if plan.count_only else offsets_of(hits, plan.needles)
    if error:
        error.result = result
        raise error
    return result


def save(job: Job, plan: Plan, file: OutputFile) -> Incomplete | None:
    writer = NpyWriter(file, plan.needles)
    error = deliver(job, plan, SearchRun(job, plan), lambda batch: writer.add(batch.hits))
    writer.finish()
    if error:
        return Incomplete(f"{error}; the other hits are in {file.commit_beside('incomplete')}")
    file.commit()
    return None


def deliver(
    job: Job, plan: Plan, run: SearchRun, take: Callable[[Batch], None]
) -> Incomplete | None:
    """Give `take` every batch, and complete the job's summary."""
    summary, source = job.summary, plan.source
    with job, contextlib.closing(run.batches()) as batches:
        for batch in batches:
            began = time.perf_counter()
            take(batch)
            summary.write_s += time.perf_counter() - began
    summary.find_pace(reads_file=isinstance(source, FileSource), writes_file=False)
    summary.details["matches"] = run.count
    if job.session.backend:  # named even where there was nothing to search
        summary.backends.setdefault(job.session.backend, 0)
    missed = sum(stop - start for start, stop in run.unreadable)
    if isinstance(source, ProcessMemory):
        # Every process has such pages, so they do not make the search incomplete.
        missed += sum(m.stop - m.start for m in source.mappings if not m.is_readable)
        summary.details["unreadable_pages"] = pages = -(-missed // PAGE_BYTES)
        if pages:
            log.warning("skipped %d unreadable pages (%s)", pages, format_size(missed))
        return None
    summary.details["unreadable"] = [list(gap) for gap in run.unreadable]
    for start, stop in run.unreadable:
        log.warning("%s: bytes %d to %d are unreadable", plan.haystack.name, start, stop - 1)
    if not missed:
        return None
    return Incomplete(
        f"the search is incomplete: {format_size(missed)} of {plan.haystack.name} could not be"
        " read; rescue it with ddrescue, and search the copy"
    )
