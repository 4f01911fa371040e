"""What a task is given, and what it gives back."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from gpugrid.data.blobs import Blob
from gpugrid.data.files import NotVisible
from gpugrid.errors import GridError
from gpugrid.platform.portable import SYSTEM
from gpugrid.protocol.attempts import NotSaved, Piece
from gpugrid.protocol.messages import Backend
from gpugrid.protocol.resources import Resources

if TYPE_CHECKING:
    from gpugrid.blobs.task_data import TaskData
    from gpugrid.pipeline.engine import Engine
    from gpugrid.pipeline.lane import Lane

T = TypeVar("T")
R = TypeVar("R")

Send = Callable[[Any], Any]
SendEach = Callable[[Iterable[Any]], Generator[Any, None, None]]
Fetch = Callable[[Blob], memoryview]


def ignore(message: object) -> None:
    """The reply of a job that takes no messages."""


def unknown() -> None:
    """The estimate of a grid that has no history."""


def own_bytes(blob: Blob) -> memoryview:
    """Fetch a blob that has come with its bytes."""
    assert blob.data is not None
    return blob.data


def _own_data() -> "TaskData":
    from gpugrid.blobs.task_data import TaskData  # late: a submitter needs only this file's types

    return TaskData()


class CardUse(NamedTuple):
    """Of one program, at present."""

    vram_bytes: int | None = None  # on the card where it has most; None if that is hidden
    load_percent: float | None = None  # summed over the cards that it is on
    is_crowded: bool = False  # lately, one that took too much left less than this one's share


@dataclass(frozen=True)
class Context:
    """The one argument of every task: the engine, and the way to the job's home."""

    source: "Engine | Callable[[], Engine]"  # the engine, or what makes it at first use
    cancelled: Callable[[], bool] = bool  # true once no one wants the result
    send: Send = ignore  # hands a message to the task's `on_message`, once, and gives the reply
    fetch: Fetch = own_bytes  # gives a blob's bytes, read-only
    worker: str = ""  # its name
    backend: Backend = "cpu"
    scratch: str | None = None  # in a submitter's process, a folder that goes with the process
    environment: Path | None = None  # the folder of the job's own packages
    downloads: Path | None = None  # the folder that the job's user keeps on this lender
    may_change_place: bool = False  # between memory and disk, by raising `SavedElsewhere`
    label: Callable[[str], None] = ignore  # says what the output from now on belongs to
    flush_output: Callable[[], object] = bool  # once a task: waits until its home has the output
    # The mean time until the owner returns, at the present risk. Each call may ask the head.
    mean_idle_s: Callable[[], float | None] = unknown
    address: str = "local"  # the worker's, as Dask knows it
    data: "TaskData" = field(default_factory=_own_data)  # data sets, from this machine's disk
    resources: Resources = Resources()  # noqa: RUF009 (it is frozen)
    more_cards: Sequence[str] = ()  # beside the worker's own, as CUDA knows them
    card_use: Callable[[list[int]], CardUse] = lambda pids: CardUse()
    # In a cell: shows a file or a folder at a second path, for the length of a block.
    mounted: Callable[[Path, Path], AbstractContextManager[None]] | None = None
    # For `send_each` in a submitter's process, where threads would take turns on its one socket.
    send_through_parent: SendEach | None = None
    _spans: list[tuple[float, float, float]] = field(default_factory=list)

    @property
    def engine(self) -> "Engine":
        return self.source() if callable(self.source) else self.source

    def send_each(self, messages: Iterable[Any]) -> Generator[Any, None, None]:
        """The replies in order. Several messages travel at once, to fill the link.

        No message is still on its way once the generator has ended or is closed.
        """
        if self.send_through_parent:
            return self.send_through_parent(messages)
        from gpugrid.blobs.folder import in_threads  # late: a submitter needs none of it

        return in_threads(self.send, messages)

    def send_pieces(self, task: int, attempt: int, pieces: Iterable[Any]) -> NotSaved | None:
        """Stops at the first piece that the home has no room for, and returns its refusal."""
        with closing(self.send_each(Piece(task, attempt, each) for each in pieces)) as replies:
            return next(filter(None, replies), None)

    def run(
        self,
        step: Callable[["Lane", T], R],
        items: Sequence[T],
        *,
        item_bytes: int = 0,
        queued: bool = False,
    ) -> list[R]:
        """Engine.run, which also stops when cancelled and notes where the time went."""

        def timed(lane: "Lane", item: T) -> R:
            start, read_s, write_s = lane.clock_s(), lane.read_s, lane.write_s
            result = step(lane, item)
            total_s = lane.clock_s() - start
            self._spans.append((total_s, lane.read_s - read_s, lane.write_s - write_s))
            return result

        return self.engine.run(
            timed, items, item_bytes=item_bytes, cancelled=self.cancelled, queued=queued
        )

    def shares(self) -> tuple[float, float]:
        """The parts of the lanes' time that went to reading the source and to writing the sink."""
        total_s, read_s, write_s = map(sum, zip((1e-9, 0.0, 0.0), *self._spans, strict=True))
        return read_s / total_s, write_s / total_s


Call = Callable[[Context], Any]  # what a task does on its worker


@dataclass(frozen=True)
class Outcome:
    """What became of a task: its value or its error, and where and how fast it ran."""

    value: Any = None
    # Our own errors travel as values, so that they do not fill the lender's log.
    error: GridError | NotVisible | None = None
    worker: str = ""
    backend: Backend = "cpu"
    seconds: float = 0.0
    read_share: float = 0.0
    write_share: float = 0.0
    fetched_bytes: int = 0  # of data sets, to the lender
    system: str = SYSTEM
