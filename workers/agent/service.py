"""The agent: watches the machine, lends each idle device, and takes it back."""

import contextlib
import logging
import math
import os
import secrets
import signal
import socket
import time
from pathlib import Path

from gpugrid import processes, systemd
from gpugrid.config import Settings
from gpugrid.connect import Connection
from gpugrid.errors import InputError
from gpugrid.protocol.messages import Heartbeat, WorkerExit
from gpugrid.workers.agent import calibration
from gpugrid.workers.agent import state as stored
from gpugrid.workers.agent.event_loop import Loop
from gpugrid.workers.agent.heartbeats import Uplink
from gpugrid.workers.agent.lender import Lender, Premises
from gpugrid.workers.control.findings import findings
from gpugrid.workers.control.server import Caller, Desk
from gpugrid.workers.idle.conditions import blind_spot
from gpugrid.workers.idle.readings import Logins, Snapshot
from gpugrid.workers.process.channel import Message
from gpugrid.workers.process.sandbox import INPUT_USER, Sandbox, uid_of
from gpugrid.workers.sensors.machine import Machine
from gpugrid.workers.sensors.pace import RESTING_INTERVAL_S

log = logging.getLogger(__name__)

# Terminals raise no event, so while something is lent they are looked at this often.
_LENT_STEP_S = 0.04
_STOP_LIMIT_S = 10.0


def run(settings: Settings) -> None:
    """Until SIGTERM or SIGINT."""
    if not settings.scheduler:
        raise InputError("no scheduler is set; pass --scheduler ADDRESS, or run `gpugrid join`")
    connection = Connection(settings.scheduler, settings)
    processes.adopt_orphans()
    with contextlib.closing(Agent(settings, stored.folder(settings.state), connection)) as agent:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: agent.stop())
        agent.serve()


class Agent:
    def __init__(self, settings: Settings, state: Path, connection: Connection) -> None:
        self._loop, self._settings, self._state = Loop(), settings, state
        sandbox = Sandbox.for_agent(state)
        self._premises = Premises(self._loop, sandbox, settings, state)
        self._desk = Desk(self._loop, state, sandbox.uid, self._hear)
        sandbox.sweep_leftovers()
        self._paused_until = stored.paused_until(state)
        self._machine = Machine(self._loop, settings, [os.getpid()], sandbox.uid)
        self._uplink = Uplink(connection, self._loop.wake)
        self._name, self._instance = settings.name or socket.gethostname(), secrets.token_hex(8)
        self._lenders: dict[str, Lender] = {}
        self._exits: list[WorkerExit] = []
        self._awaiting_eviction: list[Caller] = []
        self._holds: set[Caller] = set()  # each a pause that lasts as long as its connection
        self._helpers: dict[Caller, bool] = {}  # whether each has been told to hurry
        self._told: tuple[float, object] = -math.inf, None
        self._slept_s = _seconds_asleep()
        self._stopping = False

    def stop(self) -> None:
        self._stopping = True
        self._loop.wake()

    def serve(self) -> None:
        self._machine.await_first_readings()
        if self._machine.no_gpu and self._settings.device == "gpu":
            raise InputError(self._machine.no_gpu)
        if self._machine.no_gpu:
            log.warning("found no NVIDIA GPU, so lending the CPU")
        if self._premises.sandbox.uid is None:
            log.warning("jobs run as you and can read your files; `gpugrid install` confines them")
        systemd.notify("READY=1")
        while not self._stopping:
            self._step(time.monotonic())
            self._loop.run(_LENT_STEP_S if self._has_jobs() else self._rest_s())

    def _rest_s(self) -> float:
        due = [lender.verdict.due_at for lender in self._lenders.values()]
        wake_at = min([self._told[0] + 1.2 * self._uplink.interval_s(), *due])
        return max(wake_at - time.monotonic(), _LENT_STEP_S)

    def close(self) -> None:
        deadline = time.monotonic() + _STOP_LIMIT_S
        while self._has_jobs() and (now := time.monotonic()) < deadline:
            for lender in self._lenders.values():
                self._exits += lender.withdraw(now, "the agent stopped")
            self._loop.run(0.01)
        if self._told[1] is not None:
            self._uplink.close(Heartbeat(self._name, self._instance, (), tuple(self._exits)))
        self._machine.close()
        self._desk.close()

    def _has_jobs(self) -> bool:
        return any(lender.job for lender in self._lenders.values())

    def _step(self, now: float) -> None:
        snapshots = self._machine.snapshots(now, math.inf if self._holds else self._paused_until)
        sleeping = self._notice_sleep(next(iter(snapshots.values())))
        for device, lender in list(self._lenders.items()):
            if device not in snapshots:
                self._exits += lender.withdraw(now, "the GPU is no longer listed")
                if not lender.job:
                    del self._lenders[device]
        for device, seen in snapshots.items():
            if device not in self._lenders:
                self._lenders[device] = Lender(self._premises, device)
            name = (
                f"{self._name}/{seen.gpu.index}" if seen.gpu and len(snapshots) > 1 else self._name
            )
            self._exits += self._lenders[device].update(name, seen, now, self._uplink.reply(now))
        lent = self._has_jobs()
        self._set_pace(now, lent)
        self._tell_scheduler(now, [self._lenders[device] for device in snapshots])
        if not lent and sleeping:
            self._machine.logind.may_sleep.set()
        if not any(lender.job and lender.job.is_ending for lender in self._lenders.values()):
            while self._awaiting_eviction:
                self._awaiting_eviction.pop().channel.send(done=True)

    def _notice_sleep(self, seen: Snapshot) -> bool:
        """Returns whether the machine is about to sleep. Drivers often wake up damaged."""
        sleeping = isinstance(logins := seen.presence.logins, Logins) and logins.sleeping
        before_s, self._slept_s = self._slept_s, _seconds_asleep()
        if sleeping or self._slept_s - before_s > 2:
            for lender in self._lenders.values():
                lender.needs_self_test = True
        return sleeping

    def _set_pace(self, now: float, fast: bool) -> None:
        until = now + 2 * RESTING_INTERVAL_S
        kept = all(lender.verdict.is_kept_by_presence(until) for lender in self._lenders.values())
        self._machine.tend(now, fast, resting=kept and not fast)
        for helper, told in self._helpers.items():
            if told != fast:
                helper.channel.send(fast=fast)
                self._helpers[helper] = fast

    def _tell_scheduler(self, now: float, lenders: list[Lender]) -> None:
        gist = [lender.gist() for lender in lenders]
        # A little early is fine: it saves waking up for the heartbeat alone.
        due = now - self._told[0] >= 0.8 * self._uplink.interval_s()
        if not (due or self._exits or gist != self._told[1]):
            return
        lend, devices = self._settings.lend, tuple(lender.report(now) for lender in lenders)
        exits, self._exits, self._told = tuple(self._exits), [], (now, gist)
        self._uplink.send(
            Heartbeat(self._name, self._instance, devices, exits, lend.labels, lend.users)
        )
        systemd.notify("WATCHDOG=1")

    def _hear(self, caller: Caller, message: Message | None) -> None:
        if message is None:
            self._helpers.pop(caller, None)
            self._holds.discard(caller)
            self._machine.reporters.forget(caller)
        elif (op := message.get("op")) == "activity":
            # Any user may speak for their own session, but not for the input devices.
            if message.get("source") != "input" or _may_read_input(caller.uid):
                self._helpers.setdefault(caller, False)
                self._machine.reporters.hear(caller, caller.uid, message)
                if all(lender.is_kept_by_owner() for lender in self._lenders.values()):
                    self._loop.snooze()
        elif op == "pause" and _is_time(message.get("until")):
            self._pause(caller, message.get("until"))
        elif op == "hold":
            self._holds.add(caller)
            self._awaiting_eviction.append(caller)
        elif op == "check":
            caller.channel.send(**self._account())
        elif op == "reload":
            for device, lender in self._lenders.items():
                lender.known = calibration.load(self._state, device)
            caller.channel.send(done=True)
        else:
            caller.channel.send(error="the agent does not know this request; restart it")

    def _account(self) -> Message:
        """For `check` and `doctor`."""
        lenders = self._lenders.values()
        seen = [(lender.gpu, lender.conditions()) for lender in lenders]
        snapshot, *_ = self._machine.snapshots(time.monotonic(), None).values()
        return {
            "findings": findings(seen) if seen else None,
            "link": self._uplink.problem,
            "trouble": next(filter(None, (lender.trouble() for lender in lenders)), None),
            "blind": blind_spot(snapshot.presence, self._settings.idle),
        }

    def _pause(self, caller: Caller, until: float | None) -> None:
        self._paused_until = until
        if self._lenders:
            self._step(time.monotonic())  # evict first: a disk can be slow
        try:
            stored.save_pause(self._state, until)
        except InputError as error:
            caller.channel.send(error=f"done, but a restart will forget it: {error}")
        else:
            self._awaiting_eviction.append(caller)


def _is_time(until: object) -> bool:
    return until is None or (isinstance(until, float) and until > 0)


def _may_read_input(uid: int) -> bool:
    return uid in (0, os.getuid()) or uid == uid_of(INPUT_USER)


def _seconds_asleep() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
