"""Runs a search as tasks, and gives their hits in order."""

import contextlib
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gpugrid.client.job import Job, Task
from gpugrid.data.buffers import Source
from gpugrid.data.files import FileSource, NotVisible
from gpugrid.operations.search.inputs import Part, Stream
from gpugrid.operations.search.plan import Plan
from gpugrid.operations.search.query import Patterns, key_dtype
from gpugrid.operations.search.task import Found, Hits, SearchTask, Span
from gpugrid.operations.sizing import chunks_per_task
from gpugrid.readers.salvage import SourceCopy, add_range
from gpugrid.readers.views import SlicedArray
from gpugrid.units import MIB

# Of one task's hits; where they are denser, tasks get shorter. A pool has more tasks in flight.
_LOCAL_RESULT_BYTES, _POOL_RESULT_BYTES = 16 * MIB, 4 * MIB
_UNBOUNDED_HITS = 2**31
_FIRST_TASK_BYTES = 16 * MIB
_NOMINAL_CHUNK_BYTES = 8 * MIB  # sizes the tasks, where workers choose their own chunks
_MOST_EARLIER = MIB  # offsets in one task


@dataclass(frozen=True)
class Batch:
    source: Source  # holds the hits' bytes, and those around them
    hits: list[Hits]


@dataclass(frozen=True, kw_only=True)
class _PartTask(Task):
    part: Part
    result_bytes: int  # of those held; the most that its hits can take


class SearchRun:
    """`margin` is how many bytes around a hit its batch must hold.

    `keeps_all` says that the caller holds every hit anyway, so tasks need not be kept small.
    """

    def __init__(self, job: Job, plan: Plan, *, margin: int = 0, keeps_all: bool = False) -> None:
        self.count = 0
        self.unreadable: list[tuple[int, int]] = []
        self._job, self._plan, self._margin = job, plan, margin
        query, in_process = plan.needles.query, job.session.in_process
        # The patterns ride in every task.
        self._query_bytes = 2 * len(query.values) if isinstance(query, Patterns) else 0
        self._chunk_bytes = plan.chunk_bytes or _NOMINAL_CHUNK_BYTES
        self._key_bytes = np.dtype(key_dtype(query)).itemsize
        self._is_unbounded = keeps_all and in_process and plan.max_count is None
        result_bytes = _LOCAL_RESULT_BYTES if in_process else _POOL_RESULT_BYTES
        most_hits = _UNBOUNDED_HITS if self._is_unbounded else result_bytes // self._key_bytes
        most_hits = min(most_hits, max(plan.max_count or most_hits, len(query) + 1))
        self._most_hits = 0 if plan.count_only else most_hits
        source = plan.source
        is_lazy = isinstance(source, SlicedArray) and not isinstance(source.array, np.ndarray)
        self._by_reference = isinstance(source, FileSource) or (in_process and not is_lazy)
        # Short tasks come first, for an early answer and to learn how dense the hits are.
        waits_for_all = plan.max_count is None and (self._is_unbounded or plan.count_only)
        self._task_bytes = 2**63 if waits_for_all else _FIRST_TASK_BYTES
        self._fitting_bytes = 2**63
        # Several tasks would only take the GIL from the pipeline, unless someone watches them.
        is_direct = in_process and self._by_reference and source is not None and not plan.earlier
        self._is_whole = is_direct and waits_for_all and not job.on_progress

    def batches(self) -> Generator[Batch, None, None]:
        """Ascending hits. An empty batch comes now and then, as a chance to stop."""
        most = self._plan.max_count
        if most == 0:
            return
        with contextlib.closing(self._results()) as results:
            for source, found in results:
                wanted = found.count if most is None else min(found.count, most - self.count)
                self.count += wanted
                hits = []
                for base, keys in found.hits:
                    if kept := min(wanted, keys.size):
                        hits.append(Hits(base, keys[:kept]))
                        wanted -= kept
                is_last = self.count == most
                last = hits[-1].last_offset if is_last and hits else found.stop
                for start, stop in found.unreadable:
                    if start <= last or not is_last:
                        add_range(self.unreadable, start, stop)
                yield Batch(source, hits)
                if is_last:
                    return

    def _results(self) -> Generator[tuple[Source, Found], None, None]:
        haystack = self._plan.haystack
        if isinstance(haystack, Stream):
            after = self._plan.needles.query.longest - 1 + self._margin
            with contextlib.closing(haystack):
                while not haystack.has_ended:
                    yield from self._search(haystack.parts(self._margin, after))
                    yield Source(), Found(0)
            return
        done = 0
        try:
            for source, found in self._search([haystack.whole]):
                done = found.stop
                yield source, found
        except NotVisible:
            self._by_reference = False
            yield from self._search([haystack.whole.after(done)])

    def _search(self, parts: Iterable[Part]) -> Iterator[tuple[Source, Found]]:
        tasks = (self._task(piece) for part in parts for piece in self._cut(part))
        alone = ((task, self._job.finish(self._job.start(task, is_urgent=True))) for task in tasks)
        for task, found in alone if self._is_whole else self._job.ordered(tasks):
            assert isinstance(task, _PartTask)
            rest = task.part.after(found.stop)
            self._job.summary.bytes_in -= _size(rest.spans)
            if not self._job.session.in_process:
                sent = sum(hits.keys.nbytes for hits in found.hits)
                self._job.summary.network_bytes += sent - task.result_bytes
            if self._most_hits:
                bytes_per_hit = (task.bytes_in - _size(rest.spans)) / max(found.count, 1e-3)
                self._fitting_bytes = max(4096, int(bytes_per_hit * self._most_hits / 2))
            yield task.part.source, found
            if rest.spans:
                yield from self._search([rest])

    def _cut(self, part: Part) -> Iterator[Part]:
        """Pieces of one task each."""
        earlier, longest = self._plan.earlier, self._plan.needles.query.longest
        spans: list[Span] = []
        left = 0
        for span in part.spans:
            start = span.start
            while start < span.stop:
                if earlier:
                    offset = earlier.next_from(start)
                    if offset is None or offset >= span.stop:
                        break
                    start = offset
                left = left or self._next_task_bytes()
                stop = min(start + left, span.stop)
                if earlier:
                    stop = earlier.stop_for(start, stop, _MOST_EARLIER)
                spans.append(span.part(start, stop, longest))
                left, start = 0 if earlier else left - (stop - start), stop
                if not left:
                    yield Part(part.source, tuple(spans))
                    spans = []
        if spans:
            yield Part(part.source, tuple(spans))

    def _next_task_bytes(self) -> int:
        if self._is_whole:
            return self._fitting_bytes
        session, chunk_bytes = self._job.session, self._chunk_bytes
        # Hits take little room, so one worker gains nothing from having a small input in parts.
        size = 2**63 if session.in_process else self._plan.haystack.size or 2**63
        most = chunk_bytes * chunks_per_task(
            session,
            chunks=-(-size // chunk_bytes),
            chunk_bytes=chunk_bytes,
            held_bytes=0 if self._by_reference else chunk_bytes,
        )
        task_bytes = min(self._task_bytes, self._fitting_bytes, most)
        self._task_bytes = max(self._task_bytes, 2 * task_bytes)
        return task_bytes

    def _task(self, part: Part) -> Task:
        plan, source, spans, size = self._plan, part.source, part.spans, _size(part.spans)
        if not self._by_reference:
            began = time.perf_counter()
            source = SourceCopy(source, ((span.start, span.end) for span in spans))
            self._job.summary.read_s += time.perf_counter() - began
        held_bytes = size if isinstance(plan.haystack, Stream) or not self._by_reference else 0
        held_bytes += self._query_bytes
        most_hits = min(self._most_hits, size * len(plan.needles.query))
        result_bytes = 0 if self._is_unbounded else most_hits * self._key_bytes
        within = None
        if plan.earlier:
            within = plan.earlier.between(spans[0].start, spans[-1].stop, plan.align)
            held_bytes += within.nbytes
        call = SearchTask(
            plan.needles.query, source, spans, plan.align, within, self._most_hits, plan.chunk_bytes
        )
        chunks = sum(-(-(span.stop - span.start) // self._chunk_bytes) for span in spans)
        return _PartTask(
            call, chunks, size, held_bytes + result_bytes, part=part, result_bytes=result_bytes
        )


def _size(spans: Iterable[Span]) -> int:
    return sum(span.stop - span.start for span in spans)
