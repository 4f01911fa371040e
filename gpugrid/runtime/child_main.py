"""The process that a submitter's code runs in. It loads neither Dask nor, until needed, CUDA.

Each of its sockets carries one task at a time. While that runs, the task's messages and fetches
go up the same socket.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import io
import os
import pickle
import select
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpugrid.blobs.task_data import DOWNLOAD_FOLDERS, stand_in
from gpugrid.data import records
from gpugrid.data.blobs import Blob
from gpugrid.data.frames import Frames, dumps, loads
from gpugrid.data.wire import Wire
from gpugrid.errors import JobError
from gpugrid.pipeline.cuda import hush_destructors
from gpugrid.platform import isolation
from gpugrid.platform.portable import passed_socket
from gpugrid.runtime import output, requests, tickets
from gpugrid.runtime.context import Context, Outcome
from gpugrid.runtime.perform import perform
from gpugrid.runtime.worker import Runtime

_LIKELY = ("run.job", "run.task", "map.job")


def main(sockets: list[int], scratch: str, is_lent: bool) -> None:
    if sys.platform != "win32":
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it may print from outside the foreground
    os.dup2(2, 1)  # a caller's standard output is for results
    atexit.register(_close_files)  # the first, and so after the user's own
    lines = [_Line(number, Wire(passed_socket(fd)), is_lent) for number, fd in enumerate(sockets)]
    for line in lines[1:]:
        threading.Thread(target=line.serve, args=(scratch,), daemon=True).start()
    lines[0].load_ahead()
    gc.enable()  # the reaper turned it off for the imports
    lines[0].serve(scratch)  # on the main thread, where a function may set signals


def _close_files() -> None:
    """Python's own exit may close a file before the buffer above it, or never."""
    files = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]
    for layer in io.TextIOBase, io.BufferedIOBase:
        found = (each for each in files if isinstance(each, layer))
        # A compressor writes its end to a plain buffer, whose type is built in.
        for file in sorted(found, key=lambda each: type(each).__module__ == "_io"):
            with contextlib.suppress(Exception):
                file.close()


class _Line:
    def __init__(self, number: int, wire: Wire, is_lent: bool) -> None:
        wire.socket.set_inheritable(False)
        self._wire, self._is_lent, self._turn = wire, is_lent, threading.Lock()
        self._labels = output.Labels(number, is_on=is_lent)
        self._task: object = None

    def load_ahead(self) -> None:
        """Until the first task comes, load what it is likely to need."""
        for name in _LIKELY:
            if not select.select([self._wire.socket], [], [], 0)[0]:
                importlib.import_module(f"gpugrid.operations.{name}")

    def serve(self, scratch: str) -> None:
        pid = os.getpid()
        with contextlib.suppress(OSError):
            while True:
                header, *call = self._wire.receive_frames()
                outcome, value = self._perform(header, call, scratch)
                del call
                if os.getpid() != pid:  # a fork of the function has returned
                    os._exit(0)
                error = requests.class_of(outcome.error), str(outcome.error)
                times = outcome.seconds, outcome.read_share, outcome.write_share
                with self._turn:
                    self._task = None
                    self._wire.send_frames([requests.encode("done", *error, *times), *value])
                del outcome
                del value
        if self._is_lent or self._task:  # or else it was retired, and exits as a program does
            os._exit(0)

    def _perform(self, header: memoryview, call: Frames, scratch: str) -> tuple[Outcome, Frames]:
        options, given = pickle.loads(header)
        self._task = task = object()
        os.environ["GPUGRID_WORKER"] = worker = given["worker"]
        if downloads := given["downloads"]:
            _keep_downloads_in(downloads, scratch)

        def ask(name: str, *arguments: object, frames: Frames = ()) -> Any:
            return loads(self._ask(task, [requests.encode(name, *arguments), *frames]))

        def fetch(blob: Blob) -> memoryview:
            if blob.data is not None:
                return blob.data
            return self._ask(task, [requests.encode("fetch", blob.name, blob.size)])[0]

        def flush_output() -> None:
            self._labels.mark()
            ask("flush")

        @contextlib.contextmanager
        def mounted(source: Path, path: Path) -> Iterator[None]:
            ask("mount", str(source), str(path))
            try:
                yield
            finally:
                ask("unmount", str(path))

        context = Context(
            _runtime(options).engine,
            send=lambda message: ask("send", frames=records.dumps(message)),
            send_through_parent=functools.partial(tickets.send_each, ask),
            fetch=fetch,
            backend=options.backend,
            scratch=scratch,
            label=self._labels.set,
            flush_output=flush_output,
            mean_idle_s=functools.partial(ask, "mean_idle_s"),
            data=stand_in(ask),
            card_use=functools.partial(ask, "card_use"),
            mounted=mounted if isolation.INSIDE in os.environ else None,
            **given,
        )
        with self._labels:
            try:
                outcome = perform(loads(call), context, lambda fault: hush_destructors())
                return outcome, dumps(outcome.value)
            except Exception as error:
                traceback.print_exc()
                return Outcome(None, JobError(f"a task failed with {error!r}"), worker), dumps(None)

    def _ask(self, task: object, frames: Frames) -> Frames:
        with self._turn:
            if self._task is not task:
                raise JobError("the task has ended")
            self._wire.send_frames(frames)
            has_failed, *reply = self._wire.receive_frames()
        if has_failed[0]:
            raise loads(reply)
        return reply


_runtime = functools.cache(Runtime)


@functools.cache  # once, so that what a function sets stays
def _keep_downloads_in(folder: Path, scratch: str) -> None:
    os.environ.update({name: str(folder / inside) for name, inside in DOWNLOAD_FOLDERS.items()})
    os.environ["HF_TOKEN_PATH"] = os.path.join(scratch, ".huggingface/token")  # which must not stay
