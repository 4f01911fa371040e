"""The messages of the data layer. On a wire, each request gets one answer."""

from typing import Any

from msgspec import Struct

# The name of the home that is in the scheduler's process.
HEAD = "head"


class _Header(Struct, frozen=True, tag=True):
    """What comes before a message's bytes."""


class Read(_Header, frozen=True):
    """Asks for bytes of the frames that are offered under `key`."""

    key: str
    offset: int
    size: int


class Write(_Header, frozen=True):
    """Comes with a piece of a large message, whose Post follows."""

    box: str
    id: str
    sizes: list[int]
    offset: int


class Post(_Header, frozen=True):
    """Hands a message to a box's handler. The bytes come with it, unless they were written."""

    box: str
    id: str
    sizes: list[int]
    attempt: str
    is_first: bool = False  # no copy of it was sent before, so none can come late


class Forget(_Header, frozen=True):
    """Says that the large reply to a Post has been read."""

    id: str


class Done(_Header, frozen=True):
    """The answer to a request that succeeded, with the bytes of a Read."""


class WireReply(_Header, frozen=True):
    """A handler's reply. If its bytes do not come with it, they are offered under the Post's id."""

    sizes: list[int]


class NotYet(_Header, frozen=True):
    """The answer is on its way: ask again."""


class Gone(_Header, frozen=True):
    """Nothing goes by that key or box, or no longer."""


class Refused(_Header, frozen=True):
    """A handler raised an error."""

    reason: str
    is_input_error: bool


Header = Read | Write | Post | Forget | Done | WireReply | NotYet | Gone | Refused


class WireRequest(Struct, frozen=True):
    """A worker that wants a wire to a home."""

    address: str
    name: str


class Rings(Struct, frozen=True):
    """What the head tells a home."""

    callers: list[WireRequest]  # once for each wire that is wanted
    gone: list[str]  # the addresses, of those asked about, that are no longer a worker's


class Holder(Struct, frozen=True):
    """A worker that has a blob or is fetching it, and the key under which it offers that copy."""

    address: str
    key: str


class Copy(Struct, frozen=True, array_like=True):
    """Bytes of an upload, from `at` on, that are not sent, as the stored blob `name` has them."""

    at: int
    name: str
    offset: int
    size: int


class Segment(Struct, frozen=True):
    """What comes with each part of a blob that a client uploads to the head."""

    name: str
    size: int
    upload: str
    copies: tuple[Copy, ...] = ()  # with these, the segment is all the rest of the blob


class TaskReference(Struct, frozen=True):
    """What the scheduler carries in place of a task's call."""

    home: str
    key: str
    sizes: list[int]
    frames: list[Any] | None  # of a small call, from `carried`
    has_wires: bool  # false on a Dask cluster without our plugin


# What the scheduler carries in place of a task's result: the id of the attempt that sent it to
# the home, or else its frames.
Receipt = str | list[Any]


def result_box(key: str) -> str:
    """The box for the result of the task with that key. Its messages go to the key itself."""
    return f"{key}/result"
