"""The child process of an embedded grid. It does not load Dask."""

import contextlib
import os
import pickle
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from gpugrid.errors import InputError, JobError
from gpugrid.pipeline.cuda import NoGpu, hush_destructors
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.protocol.messages import Backend
from gpugrid.runtime.context import Context, Outcome
from gpugrid.runtime.perform import perform


@dataclass(frozen=True)
class LocalDevice:
    """The device that an embedded grid has found."""

    backend: Backend
    model: str
    no_gpu: str | None  # why it uses the CPU, if it was not told to
    vram_bytes: int = 0
    compute_capability: float | None = None


def choose(
    device: str, open_engine: Callable[[EngineOptions], Engine]
) -> tuple[Engine, LocalDevice]:
    """An engine for `device`: gpu, cpu or auto."""
    engine = no_gpu = None
    if device != "cpu":
        try:
            engine = open_engine(EngineOptions("cuda"))
        except NoGpu as error:
            if device == "gpu":
                raise InputError(f"found no GPU: {error}; or pass --device cpu") from None
            no_gpu = str(error)
    engine = engine or open_engine(EngineOptions("cpu"))
    found = engine.device
    return engine, LocalDevice(found.backend, found.model, no_gpu, **found.facts())


def main() -> None:
    if sys.platform == "linux":  # elsewhere, and before this, the socket's end tells it
        from gpugrid.processes import die_with_parent

        die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it may print from outside the foreground
    os.dup2(2, 1)  # the caller's standard output is for results
    sys.stdout = sys.stderr
    device, number = sys.argv[1:]
    channel = socket.socket(fileno=int(number))
    channel.set_inheritable(False)
    with contextlib.suppress(EOFError, OSError):
        try:
            engine, found = choose(device, Engine)
        except InputError as error:
            _send(channel, error)
        else:
            _send(channel, found)
            while True:
                _serve_one(channel, engine)
    os._exit(0)


def _serve_one(channel: socket.socket, engine: Engine) -> None:
    with channel.makefile("rb") as stream:
        call, worker = pickle.load(stream)
    try:
        outcome = perform(call, Context(engine), worker, lambda fault: hush_destructors())
    except Exception as error:
        traceback.print_exc()
        failure = JobError(f"a task failed with {error!r}")
        outcome = Outcome(None, failure, worker)
    _send(channel, outcome)


def _send(channel: socket.socket, message: object) -> None:
    with channel.makefile("wb") as stream:
        pickle.dump(message, stream, protocol=5)
