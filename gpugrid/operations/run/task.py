"""One task of a job of programs, on its worker."""

import contextlib
import errno
import hashlib
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpugrid.blobs.disk import KEPT_FREE
from gpugrid.data import archive
from gpugrid.data.blobs import Blob
from gpugrid.errors import JobError, describe_exit
from gpugrid.operations.run import checkpoints, systems, variables
from gpugrid.operations.run.ending import ProgramEnd
from gpugrid.operations.run.files import WorkFolder
from gpugrid.operations.run.laying import LaidOutData
from gpugrid.operations.run.meter import Meter, as_variables
from gpugrid.operations.run.metrics import read_metrics
from gpugrid.operations.run.patterns import literal
from gpugrid.operations.run.plan import VERSION, Program
from gpugrid.operations.run.program import CappedLog, RunningProgram
from gpugrid.operations.run.pulse import Pulses
from gpugrid.operations.run.surroundings import Surroundings, surroundings
from gpugrid.operations.run.sweep import fill
from gpugrid.operations.run.watcher import CheckpointWatcher
from gpugrid.operations.task_table import Metric
from gpugrid.platform.portable import SYSTEM
from gpugrid.platform.scratch import MEMORY
from gpugrid.protocol.attempts import (
    PIECE_BYTES,
    Begin,
    Begun,
    Checkpoint,
    Log,
    LogName,
    NotSaved,
    Recall,
    Save,
    Usage,
)
from gpugrid.runtime.cards import DEVICES
from gpugrid.runtime.context import Context
from gpugrid.runtime.spill import SavedElsewhere
from gpugrid.text import hide_values
from gpugrid.units import MIB, format_time

BAD_RESUME_S = 60.0  # a failure this soon after resuming, with no new save, blames the checkpoint
_LOOK_EVERY_S, _LOOKING_SHARE, _MOST_LOOKING_SHARE = 0.05, 0.02, 0.1
_LOG_EVERY_S = 0.2
_NOT_FOUND, _NOT_EXECUTABLE, _KILLED = 127, 126, 137  # as a shell has them
_CRASHED = 2**31  # from here on, a status of Windows' stands for a fault
_MOST_CROWDINGS = 3
_MOST_CARRIED_BYTES = 32 * MIB  # of outputs in a result, which passes through memory whole


class ProgramCall(msgspec.Struct, frozen=True):
    """Runs the program once, or again from an older checkpoint if the newest lets it down."""

    program: Program
    task: int
    parameters: dict[str, str]
    file: Blob | None = None  # in a job of version 1, an archive of the one from --each
    is_attached: bool = False

    def __call__(self, context: Context) -> ProgramEnd:
        if self.program.version > VERSION:
            raise JobError("the job is from a newer gpugrid; upgrade the lenders")
        for _ in range(2):
            with contextlib.suppress(_DataChanged):
                return self._run(context)
        return ProgramEnd("it changes its --data or --input, which is read-only; write elsewhere")

    def _run(self, context: Context) -> ProgramEnd:
        older = crowdings = 0
        while True:
            begun: Begun = context.send(Begin(self.task, context.worker))
            checkpoint = next(iter(begun.checkpoints[older:]), None)
            attempt = _Attempt(self, context, begun)
            if older:
                start = "the one before" if checkpoint else "the beginning"
                attempt.warn(f"it failed on resuming from its last save, so it began at {start}")
            if crowdings:
                attempt.warn("it ran again, since another task had taken its VRAM")
            ended = attempt.run(checkpoint)
            if attempt.was_crowded_out and crowdings < _MOST_CROWDINGS:
                crowdings += 1
            elif attempt.blames_checkpoint and not older:
                older = 1
            else:
                break
        is_large = ended.outputs and ended.outputs.size > _MOST_CARRIED_BYTES
        return self._send_outputs(ended, context) if is_large and self.is_attached else ended

    def _send_outputs(self, ended: ProgramEnd, context: Context) -> ProgramEnd:
        """As the pieces of a save go. A detached task's whole result goes in pieces anyway."""
        assert ended.outputs
        data = context.fetch(ended.outputs)
        pieces = [data[at : at + PIECE_BYTES] for at in range(0, data.nbytes, PIECE_BYTES)]
        if refusal := context.send_pieces(self.task, ended.attempt, pieces):
            return replace(ended, outputs=None, problem=f"its result is lost: {refusal.reason}")
        names = tuple(Blob.of(each).name for each in pieces)
        return replace(ended, outputs=None, output_pieces=names)


class _DataChanged(Exception):
    """The lender's copy of the data is damaged, so nothing counts that the program did with it."""


class _Attempt:
    def __init__(self, call: ProgramCall, context: Context, begun: Begun) -> None:
        self.blames_checkpoint = self.was_crowded_out = False
        self._call, self._program, self._context, self._begun = call, call.program, context, begun
        self._logs: dict[LogName, CappedLog] = {"stdout": CappedLog(), "stderr": CappedLog()}
        self._warnings: list[str] = []
        self._watcher: CheckpointWatcher | None = None
        self._meter: Meter | None = None

    def warn(self, message: str) -> None:
        self._warnings.append(message)

    def run(self, checkpoint: Checkpoint | None) -> ProgramEnd:
        try:
            with surroundings(self._name(), self._context) as where:
                self._work, self._data = where.work, LaidOutData(self._context, where)
                if checkpoint and not self._fits(index := checkpoints.index_of(checkpoint)):
                    if index.system != SYSTEM and self._begun.may_move:
                        why = f"its last save can be used only on {index.system.title()}"
                        return ProgramEnd(why, attempt=self._begun.attempt, cause="save")
                    self.warn(
                        "this machine cannot give it the path of its last save, so it began afresh"
                    )
                    checkpoint = None
                folder = self._lay_out(checkpoint)
                start = time.monotonic()
                with self._data.mounted() as unmounted:
                    status, problem = self._execute(where, folder, unmounted)
                seconds = time.monotonic() - start
                self._send_logs(is_over=True)
                self._check_data()
                outputs, warnings = folder.outputs()
                metrics = self._metrics(has_succeeded=not problem)
        except OSError as error:
            self._send_logs(is_over=True)
            return ProgramEnd(_trouble_with_files(error), attempt=self._begun.attempt)
        is_its_own = problem and not (self._meter and self._meter.problem)
        self.was_crowded_out = bool(is_its_own and self._meter and self._meter.was_crowded_out())
        if checkpoint and is_its_own and self._watcher and not self._watcher.saves:
            limit_s = self._program.time_limit_s
            self.blames_checkpoint = seconds < min(BAD_RESUME_S, limit_s or BAD_RESUME_S)
        if self._watcher:
            warnings += self._watcher.warnings(has_succeeded=not problem)
        tail = self._logs["stderr"].tail.decode(errors="replace") if problem else ""
        tail = hide_values(tail.removesuffix(f"gpugrid: {problem}\n"), self._program.variables)
        attempt, warnings = self._begun.attempt, self._warnings + warnings
        sizes = self._data.fetched_bytes, self._data.file_bytes
        return ProgramEnd(
            problem,
            status,
            seconds,
            attempt,
            tail,
            outputs,
            tuple(warnings),
            *sizes,
            metrics=metrics,
            usage=self._meter.usage() if self._meter else Usage(),
        )

    def _metrics(self, has_succeeded: bool) -> dict[str, Metric]:
        if not (name := self._program.metrics):
            return {}
        metrics, trouble = read_metrics(self._work / fill(name, self._values()))
        if trouble and has_succeeded:
            self.warn(f"--metrics {name}: {trouble}")
        return metrics

    def _note(self) -> str:
        is_unmatched = self._watcher and not self._watcher.has_match
        return "--checkpoint matches no file that it has written so far" if is_unmatched else ""

    def _check_data(self) -> None:
        if not self._data.is_intact():
            raise _DataChanged

    def _send_save(self, pieces: Iterable[bytes], saved: Checkpoint) -> NotSaved | None:
        context, which = self._context, (self._call.task, self._begun.attempt)
        if not (refusal := context.send_pieces(*which, pieces)):
            self._check_data()
        return refusal or context.send(Save(*which, saved))

    def _name(self) -> str:
        job = self._program.token_in(self._begun.job)
        return hashlib.sha256(f"{job} {self._call.task}".encode()).hexdigest()[:12]

    def _fits(self, index: checkpoints.FolderIndex) -> bool:
        """Programs store their folder's path in a save, and go wrong where that has changed."""
        if index.system != SYSTEM:
            return checkpoints.suits_both_systems(index, self._recall)
        if index.folder in ("", str(self._work)):
            return True
        was_in_memory, is_in_memory = (
            Path(x).is_relative_to(MEMORY) for x in (index.folder, self._work)
        )
        if self._context.may_change_place and was_in_memory != is_in_memory:
            raise SavedElsewhere
        return False

    def _recall(self, pieces: Iterable[str]) -> Iterator[bytes]:
        return self._context.send_each(Recall(self._call.task, each) for each in pieces)

    def _lay_out(self, checkpoint: Checkpoint | None) -> WorkFolder:
        for blob in filter(None, (self._program.project, self._call.file)):
            archive.unpack(self._context.fetch(blob), self._work)
        self._data.lay_out(self._program, self._call.parameters.get("file", ""))
        folder, resumed = WorkFolder(self._work, self._data.mounts), None
        if checkpoint:
            resumed = checkpoints.restore(checkpoint, self._work, self._recall)
            for name, target in resumed.links.items():
                (link := archive.place_in(self._work, name)).unlink(missing_ok=True)
                link.symlink_to(target)
        if patterns := self._program.checkpoint:
            values = {name: literal(value) for name, value in self._values().items()}
            patterns = tuple(fill(each, values) for each in patterns)
            self._watcher = CheckpointWatcher(
                folder, patterns, self._send_save, resumed, self._program.checkpoint_every_s
            )
        return folder

    def _values(self) -> dict[str, str]:
        return {**self._call.parameters, "task": str(self._call.task)}

    def _variables(self, where: Surroundings) -> dict[str, str]:
        ours = variables.plain(self._context.backend, self._context.environment, where)
        ours |= as_variables(self._context, ours[DEVICES])
        if folders := self._program.import_path:
            paths = *(str(where.work / each) for each in folders), ours.get("PYTHONPATH")
            ours["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        # So that Python prints its stack at a crash, and at the time limit.
        found = {"PYTHONFAULTHANDLER": "1"} | ours | self._program.variables
        for name in {"PYTHONPATH", "LD_PRELOAD"} & ours.keys() & self._program.variables.keys():
            found[name] += os.pathsep + ours[name]
        numbers = {"JOB": self._begun.job, "TASK": self._call.task, "ATTEMPT": self._begun.attempt}
        return found | {f"GPUGRID_{name}": str(number) for name, number in numbers.items()}

    def _execute(
        self, where: Surroundings, folder: WorkFolder, shown: list[tuple[Path, Path]]
    ) -> tuple[int, str | None]:
        """The exit status, and what went wrong."""
        values = self._values() | ({"input": str(given)} if (given := self._data.input) else {})
        command = [fill(argument, values) for argument in self._program.command]
        settings, limit_s = self._variables(where), self._program.time_limit_s
        try:
            located = _locate(command, self._work, settings["PATH"])
            program = RunningProgram(located, self._work, settings, limit_s, self._logs, shown)
        except OSError as error:
            return self._explain(command[0], error)
        self._meter = meter = Meter(program, self._context)
        pulses = Pulses(program, folder, self._context.send, self._note, meter.usage)
        try:
            self._attend(program, pulses)
        finally:
            status = program.end()
            pulses.end()
            meter.join()
        if meter.problem:
            self._logs["stderr"].write(f"gpugrid: {meter.problem}\n".encode())
            return _KILLED, meter.problem
        if program.timed_out:
            return _KILLED, f"it ran into the time limit of {format_time(limit_s or 0)}"
        if 0 < status < _CRASHED and self._watcher:
            self._watcher.look_last(program)
        return (status if status >= 0 else 128 - status), describe_exit(status) if status else None

    def _attend(self, program: RunningProgram, pulses: Pulses) -> None:
        """Until it ends: pass on its output and its saves."""
        pause_s = _LOOK_EVERY_S if self._watcher else _LOG_EVERY_S
        while not program.ended.wait(pause_s):
            if self._begun.pulse_s and not pulses.ident:  # a brief task does without
                pulses.begin(self._begun.pulse_s)
            self._send_logs()
            _spare_the_disk(self._work)
            if self._watcher:
                start, saves = time.thread_time(), self._watcher.saves
                self._watcher.look(program)
                if self._watcher.saves == saves:
                    spent_s = time.thread_time() - start
                    longest_s = max(1.0, spent_s / _MOST_LOOKING_SHARE)
                    pause_s = min(max(_LOOK_EVERY_S, spent_s / _LOOKING_SHARE), longest_s)

    def _explain(self, name: str, error: OSError) -> tuple[int, str]:
        status, fix = _NOT_EXECUTABLE, f"it must be a program for {SYSTEM.title()}"
        fix += ", or start with a #! line" * (SYSTEM == "linux")
        if isinstance(error, FileNotFoundError):
            status, fix = _NOT_FOUND, "install it there, or put it in the current folder"
            if (self._work / name).is_file():
                fix = "what its #! line names is missing" if "/" in name else f"write ./{name}"
            elif " " in name:
                fix = "give each argument apart, or run it with sh -c"
        problem = f"cannot start {name} ({error.strerror}); {fix}"
        self._logs["stderr"].write(f"gpugrid: {problem}\n".encode(errors="replace"))
        return status, problem

    def _send_logs(self, is_over: bool = False) -> None:
        for name, log in self._logs.items():
            if data := log.take(is_over):
                self._context.send(Log(self._call.task, self._begun.attempt, name, data))
            if is_over and log.lost_bytes:
                self.warn(f"the middle of its {name} was left out; write large results to files")


def _locate(command: list[str], work: Path, path: str) -> list[str]:
    """Windows itself would look in our own folder and PATH, and not in the program's."""
    name, *arguments = command
    if sys.platform == "win32":
        name = "python" if systems.PYTHON.fullmatch(name) else name
        name = shutil.which(str(work / name)) or shutil.which(name, path=path) or name
        if name.lower().endswith((".bat", ".cmd")) and {*"".join(arguments)} & {*'"%&<>^|\n'}:
            raise OSError(errno.EINVAL, 'a batch file would act on " % & < > ^ | in its arguments')
    elif name == "python" and not shutil.which(name, path=path):
        name = sys.executable
    return [name, *arguments]


def _trouble_with_files(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM):
        return (
            f"its files do not fit there ({error.strerror});"
            " make them smaller, or --require a machine with more room"
        )
    name = ascii(os.path.basename(error.filename)) if error.filename else "a file"
    return f"cannot use {name} in its folder ({error.strerror})"


def _spare_the_disk(work: Path) -> None:
    """Where the owner lets tasks work on the disk, they may not fill it."""
    if (lent := os.environ.get("GPUGRID_ENVIRONMENTS")) and Path.cwd().is_relative_to(lent):
        disk = shutil.disk_usage(work)
        if disk.free < KEPT_FREE * disk.total:
            raise OSError(errno.ENOSPC, "only a tenth of its disk is left")
