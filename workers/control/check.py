"""One look at the machine, for `gpugrid check` and `gpugrid calibrate`."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gpugrid.config import Settings
from gpugrid.errors import InputError, JobError
from gpugrid.workers.agent import calibration
from gpugrid.workers.agent import state as stored
from gpugrid.workers.agent.calibration import Calibration
from gpugrid.workers.agent.event_loop import Loop
from gpugrid.workers.control import client as control
from gpugrid.workers.control.findings import findings
from gpugrid.workers.idle import conditions
from gpugrid.workers.idle.policy import Verdict, decide
from gpugrid.workers.idle.programs import DESKTOP, is_listed
from gpugrid.workers.idle.readings import Baseline, Gpu, Snapshot
from gpugrid.workers.process import launch as orders
from gpugrid.workers.process.channel import Message
from gpugrid.workers.process.sandbox import JOB_USER, Sandbox, uid_of
from gpugrid.workers.sensors.machine import CPU, FIRST_READINGS_S, Machine

_BASELINE_S = 3.0
_QUIET_LOAD_PERCENT = 30


@contextlib.contextmanager
def _watching(
    settings: Settings, state: Path, limit_s: float = FIRST_READINGS_S
) -> Iterator[tuple[Loop, Machine]]:
    ours = [os.getpid(), *filter(None, [control.agent_pid(state)])]
    with (
        contextlib.closing(Loop()) as loop,
        contextlib.closing(Machine(loop, settings, ours, uid_of(JOB_USER))) as machine,
    ):
        machine.await_first_readings(limit_s)
        yield loop, machine


def look(settings: Settings, limit_s: float = FIRST_READINGS_S) -> dict[str, Snapshot]:
    state = stored.folder(settings.state)
    with _watching(settings, state, limit_s) as (_, machine):
        return machine.snapshots(time.monotonic(), stored.paused_until(state))


def check(settings: Settings) -> Message:
    """Judges this moment alone: it has no past to settle in."""
    state, snapshots = stored.folder(settings.state), look(settings)
    seen, now = [], time.monotonic()
    for device, snapshot in snapshots.items():
        known = calibration.load(state, device)
        idle = replace(settings.idle, settle=0.0)
        found = list(
            decide(Verdict(), snapshot, now, idle, known.baseline or Baseline()).conditions
        )
        if known.wrong and known.measured_on == calibration.hardware(snapshot.gpu):
            found.append(conditions.Condition("self-test", False, known.wrong))
        seen.append((snapshot.gpu, found))
    return findings(seen)


def calibrate(settings: Settings) -> list[tuple[Gpu | None, Calibration]]:
    """Record each device's baseline and scores, and tell a running agent."""
    state = stored.folder(settings.state)
    if state.exists() and not os.access(state, os.W_OK):
        raise InputError(f"cannot write to {state}; use sudo, or another --state")
    results = []
    with _watching(settings, state) as (loop, machine), _agent_paused(state):
        for device, history in _observe(loop, machine).items():
            gpus = [snapshot.gpu for snapshot in history if snapshot.gpu]
            known = Calibration(baseline_of(gpus, settings.idle.ignore) if gpus else None)
            gpu = gpus[-1] if gpus else None
            known = _measure(loop, settings, gpu, known)
            calibration.save(state, device, known)
            control.ask(state, "reload")
            results.append((gpu, known))
    return results


def baseline_of(history: list[Gpu], ignore: tuple[str, ...]) -> Baseline:
    """Raises a GridError unless the readings show a quiet desktop."""
    vram_bytes, loads, names = 0, [0.0], set()
    for gpu in history:
        if gpu.problem:
            raise JobError(gpu.problem)
        ignored = [each for each in gpu.programs if is_listed(each.name, ignore)]
        counted = [each for each in gpu.programs if each not in ignored]
        for program in counted:
            # A baseline that held "python" would excuse every later training run.
            if program.name is None or (program.compute and not is_listed(program.name, DESKTOP)):
                raise JobError(
                    f"GPU {gpu.index} is in use ({conditions.describe(program)}); close that"
                    " program, or list it under ignore in [idle]"
                )
            names.add(program.name)
        vram_bytes = max(vram_bytes, conditions.foreign_vram(gpu, counted, ignored))
        loads.append(conditions.foreign_load(gpu, counted, ignored) or 0.0)
    if (load := sorted(loads)[len(loads) // 2]) > _QUIET_LOAD_PERCENT:
        raise JobError(f"GPU {history[0].index} is {load:.0f}% busy; calibrate on a quiet desktop")
    return Baseline(vram_bytes, load, tuple(sorted(names)))


@contextlib.contextmanager
def _agent_paused(state: Path) -> Iterator[None]:
    """Its job would spoil the scores. The hold ends with this process, however that ends."""
    if not (agent := control.connect(state)):
        yield
        return
    with contextlib.closing(agent):
        agent.send(op="hold")
        agent.wait()
        yield


def _observe(loop: Loop, machine: Machine) -> dict[str, list[Snapshot]]:
    history: dict[str, list[Snapshot]] = {}
    until = time.monotonic() + _BASELINE_S
    while (now := time.monotonic()) < until and CPU not in history:
        for device, snapshot in machine.snapshots(now, None).items():
            history.setdefault(device, []).append(snapshot)
        loop.run(0.25)
    return history


def _measure(loop: Loop, settings: Settings, gpu: Gpu | None, known: Calibration) -> Calibration:
    job = orders.start(loop, Sandbox(), settings, gpu, {})
    while not (ending := job.tend(time.monotonic())):
        loop.run(0.1)
    if not (learnt := known.after(job, gpu)):
        raise JobError(f"calibration failed: {ending.detail}")
    return learnt
