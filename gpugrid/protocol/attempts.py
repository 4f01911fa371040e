"""What a running task tells its job's home, which is the attached submitter or the head."""

from typing import Any, Literal

import msgspec

PIECE_BYTES = 8 * 2**20

LogName = Literal["stdout", "stderr"]
# What a lender lacked, if that is why an attempt failed there. Another lender may have it.
Cause = Literal["environment", "vram", "ram", "system", "save"]


class Checkpoint(msgspec.Struct, frozen=True):
    """One save of a task. Only the task's own kind can read its index."""

    index: bytes
    pieces: tuple[str, ...]  # the SHA-256 of each piece that it needs, in hex
    # With --verify, the head notes the owners whose machines have worked towards it.
    makers: frozenset[str] = frozenset()


class Start(msgspec.Struct, frozen=True, tag=True):
    """The first message of each run of a detached task, which goes on only if the head takes it."""

    worker: str


class Begin(msgspec.Struct, frozen=True, tag=True):
    """Opens an attempt, and closes the task's earlier ones. The reply is `Begun`."""

    task: int
    worker: str


class Begun(msgspec.Struct, frozen=True):
    """What an attempt starts from."""

    job: int
    attempt: int  # from 1
    checkpoints: tuple[Checkpoint, ...] = ()  # the last two, newest first
    pulse_s: float = 0.0  # a detached attempt sends a `Pulse` this often while no one follows it
    may_move: bool = False  # to the other system, if only that can use its save


class Log(msgspec.Struct, frozen=True, tag=True):
    """More of an attempt's output."""

    task: int
    attempt: int
    name: LogName
    data: bytes


class Piece(msgspec.Struct, frozen=True, tag=True):
    """Up to `PIECE_BYTES` of a coming `Save`, which the task's last save does not have."""

    task: int
    attempt: int
    data: Any  # bytes, or any buffer of them


class Save(msgspec.Struct, frozen=True, tag=True):
    """A checkpoint whose pieces have all been sent. The home has it once it replies."""

    task: int
    attempt: int
    checkpoint: Checkpoint


class NotSaved(msgspec.Struct, frozen=True):
    """The reply to a `Piece` or a `Save` for which the home has no room.

    The home drops what it had of that save, and keeps the earlier ones. The task goes on. Pieces
    that were still on their way are dropped at the next save, or when the attempt ends.
    """

    reason: str


class Recall(msgspec.Struct, frozen=True, tag=True):
    """Asks for a piece of one of the task's checkpoints. The reply is its bytes."""

    task: int
    piece: str


class Usage(msgspec.Struct, frozen=True):
    """What an attempt has used. None where nothing was measured."""

    peak_ram_bytes: int | None = None
    peak_vram_bytes: int | None = None  # on one card
    gpu_load: float | None = None  # the mean, in percent


class Pulse(msgspec.Struct, frozen=True, tag=True):
    """A detached attempt asks whether anyone follows its files, and sends what has changed.

    The reply has each follower's feed by name: None while it is still reading, or else what it
    has of the files, which is empty after the first time. The head opens neither that nor a batch.
    """

    note: str  # for `job show`
    batches: dict[str, bytes]  # by feed
    usage: Usage = Usage()


class Deadline(msgspec.Struct, frozen=True, tag=True):
    """Has the head fail a detached attempt that is still running after this long."""

    seconds: float
    problem: str


# The home raises JobError for a message of a closed attempt.
TaskMessage = Begin | Log | Piece | Save | Recall
