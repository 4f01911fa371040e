"""A job's function and common arguments, and what a worker keeps of them between tasks."""

import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpugrid.errors import InputError
from gpugrid.operations.map.array_tree import ArrayTree, Pickled, put_together, unpickled
from gpugrid.operations.map.failure import CallFailure
from gpugrid.operations.map.script import Script
from gpugrid.pipeline.copies import Copies, plan_upload
from gpugrid.pipeline.engine import Engine


@dataclass(frozen=True)
class Program:
    """A user's function, and the arguments of all its calls."""

    function: Callable[..., Any] | Pickled | Script
    shared: ArrayTree  # of the arguments before the input, and of the keyword arguments


class LoadedProgram:
    """A program that is ready to run on one device."""

    def __init__(self, program: Program, engine: Engine) -> None:
        self.function = _load(program.function)
        arrays, pieces = plan_upload(engine, program.shared.arrays)
        Copies(engine).add(pieces).result()
        if engine.device.is_host:  # every call sees them, many at a time
            for array in arrays:
                array.flags.writeable = False
        self._before, self._keywords = put_together(program.shared.frame, arrays)
        self._spreads = not accepts(self.function, *self._before, None, **self._keywords)
        # Batches share these, so that one's copies start as the other's end.
        self.uploads, self.downloads = Copies(engine), Copies(engine)
        self.joining = threading.Lock()
        self.last_turn = threading.Event()  # set once the latest batch's kernels have run
        self.last_turn.set()
        self.budget_bytes = engine.device.memory_bytes // 2  # a worker runs two tasks at a time

    def __call__(self, value: Any) -> Any:
        if self._spreads and isinstance(value, tuple | list):
            return self.function(*self._before, *value, **self._keywords)
        if self._spreads and isinstance(value, dict):
            return self.function(*self._before, **value, **self._keywords)
        return self.function(*self._before, value, **self._keywords)


def accepts(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> bool:
    if isinstance(inputs := getattr(function, "nin", None), int):  # a ufunc
        return len(args) >= inputs
    try:
        inspect.signature(function).bind(*args, **keywords)
    except ValueError:  # it has no signature
        return True
    except TypeError:
        return False
    return True


def _load(packed: Callable[..., Any] | Pickled | Script) -> Callable[..., Any]:
    try:
        return packed.load() if isinstance(packed, Script) else unpickled(packed)
    except (InputError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        failure = CallFailure.of(error)
        places = [line.strip() for line in failure.text.splitlines() if line.startswith("  File")]
        where = f" ({places[0]})" if places and isinstance(packed, Script) else ""
        fix = "install it there" if isinstance(error, ImportError) else "mend it"
        if isinstance(error, ImportError) and error.name == "cupy":
            fix = "a function that imports CuPy needs a GPU worker"
        raise InputError(
            f"the function does not load on the worker: {failure.summary}{where}; {fix}"
        ) from None
