"""A job of programs that the head keeps: its tasks, and how its results are fetched."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpugrid.client.jobs.kept import Fetched, FetchOptions, KeptJob, TaskSet, UnfinishedMark
from gpugrid.client.jobs.results import KeptResults
from gpugrid.data.blobs import Blob
from gpugrid.operations.run import results
from gpugrid.operations.run.describe import Submission
from gpugrid.operations.run.operation import Run
from gpugrid.operations.run.plan import encode
from gpugrid.operations.run.results import ResultFolder, TaskRow
from gpugrid.operations.run.sweep import Sweep
from gpugrid.operations.run.task import NumberedCall, ProgramEnd, explain
from gpugrid.protocol.jobs import TaskRecord


def keep(submission: Submission, out: Path | None, force: bool) -> tuple[TaskSet, "KeptRun"]:
    plan, count = submission.plan, submission.plan.sweep.count
    program, table = plan.program, Blob.of(encode(plan.sweep))
    shared = filter(None, (program.project, program.input, plan.environment, table))
    own_bytes = sum(size for _, (size, _) in submission.files.values())
    tasks = TaskSet(
        kind=Run.kind,
        rates=Run.rates,
        name=program.name,
        make=functools.partial(NumberedCall, program, table),
        items=((0, submission.call(task).file) for task in range(count))
        if submission.files
        else count,
        problem=explain,
        size=own_bytes + sum(each.size for each in shared),
        traits=Run.traits,
        process=Run.process,
        environment=plan.environment,
        retries=plan.retries,
        max_fails=plan.max_fails,
        max_running=plan.max_running,
        expect_s=plan.expect_s,
    )
    where = os.path.abspath(out) if out else None
    return tasks, KeptRun(plan.sweep, where, force)


@dataclass(frozen=True)
class KeptRun(KeptJob):
    """Reads a kept job of programs. It holds neither the command nor its variables."""

    sweep: Sweep
    out: str | None
    force: bool
    results_are_all = False  # they are the rows, without the files

    def results(self, job: KeptResults) -> Iterator[TaskRow]:
        return (self._row(record, job.value(record)) for record in job.finished())

    def fetch(self, job: KeptResults, options: FetchOptions) -> Fetched:
        path = Path(options.out or self.out or f"job-{job.id}")
        mark = UnfinishedMark(path, job)
        may_replace = options.force or mark.is_there() or (self.force and not options.out)
        results.check_free(path, may_replace)
        folder, records = ResultFolder(path, self.sweep), list(job.records())
        folder.create()
        mark.put()
        begun: dict[int, int] = {}

        def begin(task: int, attempt: int) -> None:
            for each in range(begun.get(task, 0) + 1, attempt + 1):
                folder.begin(task, each)
                begun[task] = each

        for entry in job.log_entries():
            begin(entry.task, entry.attempt)
            folder.log(entry.task, entry.name, entry.data)
        for record in records:
            begin(task := record.number, record.attempts)
            ended: ProgramEnd | None = job.value(record)
            if ended and ended.outputs and ended.outputs.data:
                folder.add_outputs(task, ended.outputs.data)
            if record.state in ("failed", "cancelled") and record.checkpoints:
                folder.add_checkpoint(task, record.checkpoints[0], job.recall)
            folder.rows[task] = self._row(record, ended)
            folder.warn(task, ended.warnings if ended else ())
        folder.write_table("waiting")
        if is_whole := all(record.state == "done" for record in records):
            mark.remove()
        return Fetched(str(path), is_whole=is_whole)

    def _row(self, record: TaskRecord, ended: ProgramEnd | None) -> TaskRow:
        status, seconds = (ended.exit_status, ended.seconds) if ended else (None, None)
        task, parameters = record.number, self.sweep.parameters(record.number)
        return TaskRow(
            task, parameters, record.state, status, record.attempts, seconds, record.worker
        )
