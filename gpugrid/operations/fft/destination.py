"""An FFT job's outputs together: opened before it starts, and completed or undone after."""

import contextlib
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.client import log
from gpugrid.data.buffers import Memory
from gpugrid.data.output_file import OutputFile
from gpugrid.errors import GridError, InputError
from gpugrid.operations.fft import targets
from gpugrid.operations.fft.assembly import Assembly
from gpugrid.operations.fft.plan import FftPlan
from gpugrid.operations.fft.resume import Checkpoints
from gpugrid.readers.recording import LiveRecording, Recording

STDOUT = "-"
STDOUT_CSV = "-.csv"


@dataclass(frozen=True)
class Outputs:
    """The outputs that a user asked for."""

    path: str | None = None  # .npy, .csv, a FIFO, STDOUT or STDOUT_CSV
    in_memory: bool = False
    array: NDArray[Any] | None = None  # the caller's own, for a result in memory
    plot: str | None = None
    axes: str | None = None
    force: bool = False
    resume: bool = False

    @property
    def is_only_a_plot(self) -> bool:
        return self.plot is not None and self.path is None and not self.in_memory


class Destination:
    """The open outputs of one job."""

    def __init__(
        self, plan: FftPlan, recording: Recording | LiveRecording, outputs: Outputs
    ) -> None:
        self._plan, self._outputs = plan, outputs
        self.assembly = Assembly(plan.spec)
        self.array: NDArray[Any] | None = None
        self.rows = 0
        self._targets: list[targets.Target] = []
        self._files: list[OutputFile] = []
        self._main: OutputFile | None = None
        self._checkpoints: Checkpoints | None = None
        with contextlib.ExitStack() as self._stack:
            self._open(recording)
            self._stack = self._stack.pop_all()

    @property
    def is_file(self) -> bool:
        return self._main is not None

    @property
    def direct(self) -> targets.Target | None:
        """The target that workers may write, which leaves the client nothing to see."""
        return self._targets[0] if len(self._targets) == 1 else None

    def _open(self, recording: Recording | LiveRecording) -> None:
        plan, outputs = self._plan, self._outputs
        names = [os.path.realpath(n) for n in (outputs.path, outputs.plot, outputs.axes) if n]
        if len(set(names)) < len(names):
            raise InputError("two outputs have the same name; give each its own")
        if outputs.plot is not None:
            if plan.spec.inverse or not outputs.plot.lower().endswith(".png"):
                raise InputError("--plot draws spectra as PNG; name a .png, and omit --inverse")
            self._targets.append(targets.PlotTarget(plan, self._file(outputs.plot)))
        if outputs.axes is not None:
            targets.write_axes(plan, self._file(outputs.axes))
        if outputs.in_memory:
            self._open_array(recording)
        elif outputs.path is not None:
            self._open_path(outputs.path, recording)
        if outputs.resume and not self._checkpoints:
            raise InputError("--resume needs a file as input and a file as -o; leave it out")

    def _open_array(self, recording: Recording | LiveRecording) -> None:
        if isinstance(recording, LiveRecording):
            raise InputError(f"{recording.name} has no known end; pass out=PATH, or use fft_stream")
        out, source = self._outputs.array, recording.source
        # A chunk that runs again needs its input as it was.
        if out is not None and isinstance(source, Memory) and np.may_share_memory(out, source.data):
            raise InputError("out overlaps the input; give it an array of its own")
        try:
            target = targets.ArrayTarget(self._plan, out)
        except MemoryError:
            raise InputError("the result will not fit in memory; pass out='FILE.npy'") from None
        self.array = target.array
        self._targets.append(target)

    def _open_path(self, path: str, recording: Recording | LiveRecording) -> None:
        plan = self._plan
        if path == STDOUT_CSV:
            self._targets.append(targets.CsvTarget(plan, None))
        elif path == STDOUT:
            if sys.stdout.isatty():
                raise InputError("-o - writes binary rows; pipe them somewhere, or name a file")
            self._targets.append(targets.RawTarget("standard output", sys.stdout.fileno()))
        elif os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path):
            try:
                fd = os.open(path, os.O_WRONLY | os.O_CLOEXEC)
            except OSError as error:
                raise InputError(f"{path}: {error.strerror}; choose another output") from None
            self._stack.callback(os.close, fd)
            self._targets.append(targets.RawTarget(path, fd))
        else:
            self._open_file(path, recording)

    def _open_file(self, path: str, recording: Recording | LiveRecording) -> None:
        plan, resume = self._plan, self._outputs.resume
        if path.lower().endswith(".png"):
            raise InputError(f"-o writes numbers; for a picture, pass --plot {path}")
        file = self._main = self._file(path, resume)
        if isinstance(recording, Recording) and recording.files:
            self._checkpoints = Checkpoints(file, plan, recording.fingerprint)
            self._stack.callback(self._checkpoints.close)
            if resume and (earlier := self._load(self._checkpoints, file)):
                self.assembly, self.rows = earlier, earlier.rows
            else:
                self._checkpoints.clear()
        if path.lower().endswith(".csv"):
            self._targets.append(targets.CsvTarget(plan, file))
        elif plan.rows is None:
            self._targets.append(targets.GrowingNpyTarget(plan, file))
        else:
            target = targets.NpyTarget(plan, file, plan.rows)
            for picture in self._targets:
                for block, first_row in target.written(self.rows):
                    picture.add(block, first_row)
            self._targets.append(target)

    def _load(self, checkpoints: Checkpoints, file: OutputFile) -> Assembly | None:
        file.keep = True  # a refusal must not cost the earlier work
        if earlier := checkpoints.load():
            log.warning("resuming at frame %d of %d", earlier.frames, self._plan.frames)
        else:
            log.warning("found nothing to resume for %s; starting at the beginning", file.name)
            file.start_again()
        return earlier

    def _file(self, name: str, resume: bool = False) -> OutputFile:
        file = self._stack.enter_context(OutputFile(name, self._outputs.force, resume))
        self._files.append(file)
        return file

    def add(self, block: NDArray[Any] | None) -> None:
        """Take the next rows. None says that there are none, or that a worker wrote them."""
        if block is None:
            self.rows = self.assembly.rows
        else:
            for target in self._targets:
                target.add(block, self.rows)
            self.rows += block.shape[1]
        if self._checkpoints and self.assembly.frames < self._plan.frames:
            self._checkpoints.note(self.assembly)

    def commit(self) -> None:
        for target in self._targets:
            target.finish()
        for file in reversed(self._files):  # the result first
            file.keep = False
            file.commit()

    def close(self) -> None:
        with self._stack:
            if self._main and not self._main.is_committed:
                self._set_aside(self._main)

    def _set_aside(self, file: OutputFile) -> None:
        if self._checkpoints and self._checkpoints.saved:
            file.keep = True
            log.warning("%s is unfinished; --resume (or resume=True) goes on from here", file.name)
        elif self._plan.is_live:  # its samples cannot be read again
            with contextlib.suppress(GridError):
                if self._plan.is_one_row and not self.rows:
                    self.add(self.assembly.last_row())
                if self.rows:
                    self._targets[-1].finish()
                    log.warning("the result so far is in %s", file.commit_beside("interrupted"))
