"""Runs a detached command again, with the results that the head has."""

import contextlib
import heapq
import importlib
import io
import itertools
import math
import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import typer

from gpugrid.client.jobs.handle import not_done
from gpugrid.client.jobs.kept import Fetched, FetchOptions, KeptJob
from gpugrid.client.jobs.results import KeptResults
from gpugrid.client.operation import Operation, Result, Task
from gpugrid.data.buffers import Source
from gpugrid.errors import GridError, InputError, JobError
from gpugrid.operations.detached.cutting import Outline, cut_input, cut_one, end_of_input, outline
from gpugrid.operations.detached.journal import active_journal
from gpugrid.operations.detached.sources import Reads, SourceAtHead
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.runtime.context import Context, Outcome

T = TypeVar("T")

OUTPUT_FLAGS = ("out", "plot", "axes")


@dataclass
class KeptCommand(KeptJob):
    """A `submit` command with its arguments and its journal."""

    module: str
    arguments: dict[str, Any]
    entries: list[bytes] = field(default_factory=list)  # what each opener gave or raised
    sources: list[tuple[int, Reads]] = field(default_factory=list)  # with the size of each
    outlines: list[Outline] = field(default_factory=list)  # of the tasks

    def results(self, job: KeptResults) -> Iterator[Any]:
        raise InputError(f"job {job.id} came from a command, which writes files; call fetch()")

    def fetch(self, job: KeptResults, options: FetchOptions) -> Fetched:
        if (info := job.info()).state != "done":
            raise JobError(not_done(job, info))
        arguments: dict[str, Any] = dict(self.arguments, json=options.as_json)
        arguments["force"] = options.force or (arguments["force"] and not options.out)
        if options.out and options.out.lower().endswith(".png") and not arguments["out"]:
            arguments["plot" if arguments.get("plot") else "out"] = options.out
        elif options.out:
            arguments["out"], beside = options.out, os.path.dirname(options.out)
            for flag in OUTPUT_FLAGS[1:]:  # on another machine, their folder may be missing
                if (path := arguments.get(flag)) and not os.path.isdir(os.path.dirname(path)):
                    arguments[flag] = os.path.join(beside, os.path.basename(path))
        token, status = active_journal.set(_FetchJournal(self, job)), 0
        try:
            importlib.import_module(self.module).command(**arguments)
        except typer.Exit as ending:
            status = ending.exit_code
        finally:
            active_journal.reset(token)
        out = arguments["out"] or arguments.get("plot")
        return Fetched(out, status, is_reported=True, is_whole=True)


def load_entry(entry: bytes, source_of: Callable[[int], Source]) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(entry))
    unpickler.persistent_load = source_of  # type: ignore[method-assign]
    return unpickler.load()


class _FetchJournal:
    def __init__(self, kept: KeptCommand, job: KeptResults) -> None:
        self._job, self._entries = job, iter(kept.entries)
        self._noted = kept.sources
        self._sources = weakref.WeakSet[SourceAtHead]()  # each goes with its input
        self._outlines, self._records = deque(kept.outlines), job.records()
        self._stack = contextlib.ExitStack()
        self._engine: Engine | None = None

    def open(self, opener: Callable[[], T]) -> T:
        if (entry := next(self._entries, None)) is None:
            raise self._mismatch()
        if isinstance(value := load_entry(entry, self._source_of), GridError):
            raise value
        return value  # type: ignore[no-any-return]

    def _source_of(self, number: int) -> Source:
        self._sources.add(source := SourceAtHead(*self._noted[number], self._job.download))
        return source

    def run(self, operation: Operation[T]) -> Generator[T, None, None]:
        info, summary = self._job.info(), operation.summary
        summary.seconds = (info.ended_at or 0) - info.submitted_at
        summary.evictions, summary.lost_s = info.evictions, info.lost_s
        with self._stack:
            yield from operation.combine(self._values(operation))

    def _values(self, operation: Operation[Any]) -> Iterator[Any]:
        waiting: list[tuple[int, int, Result]] = []  # a heap
        order = itertools.count()
        while operation.position < math.inf:
            end, stored = end_of_input(operation), self._cut_again(operation)
            while stored or operation.position < end:
                for result in self._next_results(operation, stored):
                    heapq.heappush(waiting, (result.position, next(order), result))
                horizon = min(operation.position, stored[0].position if stored else math.inf)
                while waiting and waiting[0][0] <= horizon:
                    yield heapq.heappop(waiting)[2].value
        if self._outlines:
            raise self._mismatch()

    def _cut_again(self, operation: Operation[Any]) -> deque[Task | Result]:
        """The work on the next input, as the submit cut it, but with no data in it."""
        for source in self._sources:
            source.is_blank = True
        works = deque(cut_input(operation))
        for source in self._sources:
            source.is_blank = False
        for task in (work for work in works if isinstance(work, Task)):
            if not self._outlines or self._outlines.popleft() != outline(task):
                raise self._mismatch()
        return works

    def _next_results(
        self, operation: Operation[Any], stored: deque[Task | Result]
    ) -> list[Result]:
        """Work that a task gave back, as when its hits were too many to send, is done here."""
        is_stored = bool(stored) and stored[0].position <= operation.position
        work = stored.popleft() if is_stored else cut_one(operation)
        if isinstance(work, Result):
            return [work]
        if is_stored:
            record = next(self._records)
            value = self._job.value(record)
            outcome = Outcome(value, None, record.worker, record.backend, record.seconds)
        else:
            self._engine = self._engine or self._stack.enter_context(Engine(EngineOptions("cpu")))
            outcome = Outcome(work.call(Context(self._engine)), worker="this machine")
        results = operation.receive(work, outcome)
        for result in results:
            operation.summary.count(outcome, result.chunks, result.bytes_in)
        return results

    def _mismatch(self) -> InputError:
        return InputError(
            f"job {self._job.id} was submitted for another kind of output;"
            " give -o the kind that it had then, or leave it out"
        )
