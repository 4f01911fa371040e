"""Hits on standard output: as lines, or inside one JSON object."""

import functools
import json
import select
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpugrid.buffers import Memory, Source
from gpugrid.client.search.needles import Needles
from gpugrid.client.search.run import Batch
from gpugrid.errors import printable
from gpugrid.ops.file_sink import write_all, write_error
from gpugrid.ops.search.query import Patterns, numbers_of, positions_of
from gpugrid.readers.process import ProcessMemory
from gpugrid.readers.salvage import salvage

_HITS_PER_WRITE, _ANNOTATED_HITS_PER_WRITE = 65536, 1024
_JSON_START = '{"hits": ['


class Printer:
    """Raises BrokenPipeError once no one reads. `context` is how many bytes to show each side."""

    def __init__(self, needles: Needles, context: int | None, as_json: bool) -> None:
        self._needles, self._context, self._as_json = needles, context, as_json
        query = needles.query
        self._lengths = query.lengths.tolist() if isinstance(query, Patterns) else [query.longest]
        self._has_begun = False
        self._shown: Callable[[str], str] = str if as_json else functools.cache(printable)

    def add(self, batch: Batch) -> None:
        for offsets, columns in self._tables(batch):
            if self._as_json:
                names, rows = ("offset", *columns), zip(offsets, *columns.values(), strict=True)
                items = [dict(zip(names, row, strict=True)) for row in rows] if columns else offsets
                write((", " if self._has_begun else _JSON_START) + json.dumps(items)[1:-1])
                self._has_begun = True
            elif columns:
                texts = columns.values()
                write("\n".join(map("\t".join, zip(map(str, offsets), *texts, strict=True))) + "\n")
            else:
                write("%d\n" * len(offsets) % tuple(offsets))
        if not batch.hits:
            _check_reader()

    def finish(self, summary: dict[str, Any]) -> None:
        if self._as_json:
            write(f"{_JSON_START * (not self._has_begun)}], {json.dumps(summary)[1:]}\n")

    def _tables(self, batch: Batch) -> Iterator[tuple[list[int], dict[str, list[str]]]]:
        source, labels, context = batch.source, self._needles.labels, self._context
        step = _HITS_PER_WRITE if context is None and not labels else _ANNOTATED_HITS_PER_WRITE
        for base, all_keys in batch.hits:
            for start in range(0, all_keys.size, step):
                keys, columns = all_keys[start : start + step], {}
                offsets = (positions_of(keys).astype(np.int64) + base).tolist()
                if labels:
                    columns["pattern"] = [self._shown(labels[n]) for n in numbers_of(keys).tolist()]
                if isinstance(source, ProcessMemory):
                    columns["address"] = [f"{offset:#x}" for offset in offsets]
                    mappings = map(source.mapping_at, offsets)
                    columns["mapping"] = [
                        self._shown(f"{m.permissions} {m.name}") for m in mappings
                    ]
                if context is not None:
                    columns["context"] = [
                        _around(source, offset, self._lengths[number], context)
                        for offset, number in zip(offsets, numbers_of(keys).tolist(), strict=True)
                    ]
                yield offsets, columns


def _around(source: Source, offset: int, length: int, context: int) -> str:
    start = max(offset - context, source.base if isinstance(source, Memory) else 0)
    runs, _ = salvage(source, start, min(offset + length + context, source.size))
    data = b"".join(run.data.tobytes() for run in runs if run.base <= offset < run.size)
    return data.decode("latin-1").encode("unicode_escape").decode()


def write(text: str) -> None:
    try:
        write_all(sys.stdout.fileno(), np.frombuffer(text.encode(), np.uint8))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise write_error("standard output", error) from None


def _check_reader() -> None:
    """A write would say that the pipe has closed, but the next hit may be terabytes away."""
    poll = select.poll()
    poll.register(sys.stdout.fileno(), select.POLLERR | select.POLLHUP)
    if any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0)):
        raise BrokenPipeError
