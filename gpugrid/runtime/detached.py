"""A task of a job that the head keeps, on its worker. It sends its own result to the head."""

import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, cast

from gpugrid.data.blobs import Blob
from gpugrid.data.frames import SMALL_BYTES
from gpugrid.data.records import dumps, loads
from gpugrid.errors import JobError
from gpugrid.protocol.attempts import PIECE_BYTES, Begin, Begun, Cause
from gpugrid.protocol.data_sets import DataSet
from gpugrid.protocol.jobs import VERSION, Finish, Payload, ResultPiece, StoredPart

if TYPE_CHECKING:
    from gpugrid.runtime.context import Context


class TaskEnd(NamedTuple):
    """What a detached task gives its head."""

    value: Any  # is stored as a record, even if it describes a failure
    problem: str | None = None  # why it has failed
    cause: Cause | None = None  # what the lender lacked


class Arguments(Protocol):
    """What the tasks of one job share. It is `Arguments` in an operation's `job.py`.

    One that can read earlier jobs' results is a dataclass with `DetachedCall`'s field `earlier`.
    """

    item_type: ClassVar[Any]

    def run(self, number: int, item: Any, context: "Context", /) -> TaskEnd: ...


def operation_module(operation: str, name: str) -> ModuleType:
    """A stored job has only its operation's name, and the operation's folder has the rest."""
    if operation not in importlib.import_module("gpugrid.operations").NAMES:
        raise JobError(f"this gpugrid has no operation {operation!r}; upgrade it")
    return importlib.import_module(f"gpugrid.operations.{operation}.{name}")


def check_version(version: int) -> None:
    if version > VERSION:
        raise JobError("the job was stored by a newer gpugrid; upgrade this one")
    if version < VERSION:
        raise JobError("the head could not bring the job up to date, as its log says; submit again")


# The last job's arguments. A large sweep or bank is slow to read for each task.
_latest: list[tuple[Payload, Arguments]] = []


@dataclass(frozen=True)
class DetachedCall:
    """What the head sends a worker: records that the submitter wrote."""

    version: int
    operation: str
    number: int
    arguments: Payload
    item: Payload | None
    earlier: dict[str, DataSet]  # the results of the jobs of --after, by path

    def __call__(self, context: "Context") -> None:
        check_version(self.version)
        if not (arguments := next((x for key, x in _latest if key == self.arguments), None)):
            kind = operation_module(self.operation, "job").Arguments
            arguments = _load(self.arguments, kind, context)
            _latest[:] = [(self.arguments, arguments)]
        if self.earlier:
            arguments = replace(cast(Any, arguments), earlier=self.earlier)
        item = self.item and _load(self.item, arguments.item_type, context)
        following: tuple[int, Begun | None] | None = self.number, None
        while following:
            number, begun = following
            began, own = time.monotonic(), replace(context, send=_answering(context, begun))
            end = arguments.run(number, item, own)
            seconds = time.monotonic() - began
            result = [_send_frame(frame, context) for frame in dumps(end.value)]
            following = context.send(Finish(result, end.problem, seconds, end.cause))


def _answering(context: "Context", begun: Begun | None) -> Callable[[Any], Any]:
    """A `send` that spares the first `Begin` its trip, if the head has answered it already."""
    answers = [begun] if begun else []
    return lambda told: answers.pop() if answers and type(told) is Begin else context.send(told)


def _load(payload: Payload, kind: Any, context: "Context") -> Any:
    """A submitter stores each frame in one part."""
    frames = [
        memoryview(x) if isinstance(x, bytes) else context.fetch(Blob(x.name, x.size))
        for (x,) in payload
    ]
    return loads(frames, kind)


def _send_frame(frame: memoryview, context: "Context") -> list[bytes | StoredPart]:
    if frame.nbytes <= SMALL_BYTES:
        return [bytes(frame)]
    starts = range(0, frame.nbytes, PIECE_BYTES)
    return [*context.send_each(ResultPiece(bytes(frame[at : at + PIECE_BYTES])) for at in starts)]
