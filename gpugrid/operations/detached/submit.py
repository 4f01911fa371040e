"""Runs a command as far as its `submit`, and hands its tasks to the head."""

import contextlib
import io
import math
import os
import pickle
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from gpugrid.client.jobs.kept import KeptJob, TaskSet
from gpugrid.client.operation import REPEATABLE, Operation, Task
from gpugrid.connect.address import DEFAULT_ADDRESS
from gpugrid.data.blobs import Blob
from gpugrid.data.buffers import Source
from gpugrid.errors import GridError, InputError
from gpugrid.operations.detached.cutting import cut_input, outline
from gpugrid.operations.detached.fetch import OUTPUT_FLAGS, KeptCommand, load_entry
from gpugrid.operations.detached.journal import active_journal
from gpugrid.operations.detached.sources import NotedSource
from gpugrid.readers.process import ProcessMemory
from gpugrid.runtime.context import Call

T = TypeVar("T")


Keep = Callable[[TaskSet, KeptJob], None]


class _Detached(BaseException):
    """Ends the command. As after Ctrl-C, the outputs that it has opened are removed."""


@contextlib.contextmanager
def detaching(
    command: Callable[..., None], arguments: dict[str, Any], keep: Keep
) -> Iterator[None]:
    """Within this, `submit` passes the command's tasks to `keep`, and ends the command."""
    if arguments.get("resume"):
        raise InputError("--resume is for an attached job; leave it out, or leave out --detach")
    # The fetch may be in another folder, or on a machine with other settings.
    kept = arguments.copy()
    kept.update(config=None, scheduler=DEFAULT_ADDRESS, name=None, detach=False)
    for flag in OUTPUT_FLAGS:
        if (path := kept.get(flag)) and path != "-":
            kept[flag] = os.path.join(os.getcwd(), path)
    token = active_journal.set(_SubmitJournal(KeptCommand(command.__module__, kept), keep))
    try:
        with contextlib.suppress(_Detached):
            yield
    finally:
        active_journal.reset(token)


class _SubmitJournal:
    def __init__(self, kept: KeptCommand, keep: Keep) -> None:
        self._kept, self._keep = kept, keep
        self._sources: dict[int, Source] = {}  # of the input in turn, by number
        self._unsent: list[Blob] = []

    def open(self, opener: Callable[[], T]) -> T:
        try:
            value: object = opener()
        except GridError as error:  # one of several inputs may fail alone
            self._kept.entries.append(pickle.dumps(error))
            raise
        pickler = pickle.Pickler(file := io.BytesIO(), protocol=5)
        pickler.persistent_id = self._number_source  # type: ignore[method-assign]
        pickler.dump(value)
        self._kept.entries.append(entry := file.getvalue())
        opened: T = load_entry(entry, self._sources.__getitem__)
        return opened

    def _number_source(self, value: object) -> int | None:
        if isinstance(value, io.IOBase | ProcessMemory):
            raise InputError("--detach needs a file, not a stream or a process; save it first")
        if not isinstance(value, Source):
            return None
        number = len(self._kept.sources)
        self._sources[number] = noted = NotedSource(value, self._unsent)
        self._kept.sources.append((noted.size, noted.reads))
        return number

    def run(self, operation: Operation[T]) -> Generator[T, None, None]:
        inputs = self._kept.arguments.get("inputs") or ()
        tasks = TaskSet(
            kind=operation.kind,
            rates=operation.rates,
            name=" ".join([operation.kind, *map(os.path.basename, inputs[:3])]),
            make=call_of,
            items=self._items(operation),
            size=operation.total_bytes or 0,
            traits=REPEATABLE,
        )
        self._keep(tasks, self._kept)
        raise _Detached
        yield

    def _items(self, operation: Operation[Any]) -> Iterator[tuple[int, object]]:
        while operation.position < math.inf:
            for task in cut_input(operation):
                if isinstance(task, Task):
                    self._kept.outlines.append(outline(task))
                    yield task.bytes_in, (task.call, self._unsent.copy())
                    self._unsent.clear()
            while self._sources:  # a file stays open for as long as it is here
                self._sources.popitem()[1].check_unchanged()
            operation.drop_inputs()


def call_of(number: int, item: tuple[Call, object]) -> Call:
    return item[0]
