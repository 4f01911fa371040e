"""What a submitter's process may ask of its parent: a name and plain values, never a pickle.

On a lender the parent holds the machine's key, and the process runs a stranger's code.
"""

import json
from typing import Annotated, Any

import msgspec

from gpugrid.data.files import NotVisible, NotWritable
from gpugrid.data.transfer.client import DataGone, TransferFailed
from gpugrid.errors import GridError, InputError, JobError, LenderUnfit, WorkerCrashed
from gpugrid.pipeline.cuda import NoGpu
from gpugrid.protocol.data_sets import DataSet
from gpugrid.runtime.spill import SavedElsewhere

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Measure = Annotated[float, msgspec.Meta(ge=0, le=1e9)]

OF_DATA: dict[str, Any] = {  # the methods of `TaskData`
    "folder": tuple[DataSet],
    "is_intact": tuple[bool],
    "entry": tuple[DataSet, str],
    "spans": tuple[DataSet, str, _Count, _Count],
    "take_fetched_bytes": tuple[()],
}
_ARGUMENTS = OF_DATA | {
    "send": tuple[()],  # with the message's frames, which go home unopened
    "post": tuple[()],  # the same, but the answer is a ticket, and comes at once
    "collect": tuple[_Count],  # the reply for a ticket
    "fetch": tuple[str, _Count],
    "flush": tuple[()],
    "mean_idle_s": tuple[()],
    "card_use": tuple[list[int]],
    "mount": tuple[str, str],
    "unmount": tuple[str],
    # An error's class and text, then the `Outcome`'s times. With the frames of its value.
    "done": tuple[str | None, str, _Measure, _Measure, _Measure],
}
# Those that a parent or a home tells apart. An error of another class arrives as its nearest base.
ERRORS = {
    kind.__name__: kind
    for kind in (
        *(GridError, InputError, JobError, WorkerCrashed, LenderUnfit, NoGpu, SavedElsewhere),
        *(TransferFailed, DataGone, NotVisible, NotWritable),
    )
}


def encode(name: str, *arguments: object) -> memoryview:
    """Through `json`, which takes file names that are not UTF-8."""
    return memoryview(json.dumps([name, msgspec.to_builtins(arguments)]).encode())


def decode(frame: memoryview) -> tuple[str, tuple[Any, ...]]:
    try:
        name, arguments = json.loads(bytes(frame))
        return name, msgspec.convert(arguments, _ARGUMENTS[name])
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError):
        raise WorkerCrashed("its code wrote to a socket of gpugrid's") from None


def class_of(error: Exception | None) -> str | None:
    return next((x.__name__ for x in type(error).__mro__ if ERRORS.get(x.__name__) is x), None)
