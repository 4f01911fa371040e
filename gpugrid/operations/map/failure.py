"""What went wrong with one input, in a form that always travels."""

import contextlib
import os
import traceback
from dataclasses import dataclass
from typing import Any

import cloudpickle
import tblib

from gpugrid.errors import GridError

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_OUT_OF_MEMORY = ("_ALLOC_FAILED", "cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY")
_MOST_FRAMES = 100
_MOST_CHARACTERS = 2000


@dataclass(frozen=True)
class CallFailure:
    """An exception, or another reason why an input has no result."""

    summary: str  # "ValueError: the matrix is singular"
    text: str = ""  # the traceback, as the worker would print it
    exception: bytes | None = None
    frames: dict[str, Any] | None = None
    is_out_of_memory: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "CallFailure":
        """This keeps no frame alive, and so none of its arrays."""
        first = error.__traceback__
        while first and first.tb_frame.f_code.co_filename.startswith(_OURS):
            first = first.tb_next
        report = traceback.TracebackException(type(error), error, first)
        summary = f"{type(error).__name__}: {report}".removesuffix(": ")
        if isinstance(error, GridError) and not first:
            summary = str(error)
        pickled = frames = None
        with contextlib.suppress(Exception):
            if first and len(report.stack) <= _MOST_FRAMES:
                frames = tblib.Traceback(first).to_dict()
            pickled = cloudpickle.dumps(error.with_traceback(None))
        is_memory = isinstance(error, MemoryError) or (
            type(error).__module__.startswith("cupy") and any(x in summary for x in _OUT_OF_MEMORY)
        )
        text = "".join(report.format()) if first else ""
        return cls(summary[:_MOST_CHARACTERS], text, pickled, frames, is_memory)
