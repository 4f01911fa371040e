"""Talking to the agent on this machine, through the socket in its folder."""

import contextlib
import math
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpugrid.errors import InputError, JobError
from gpugrid.workers.agent.state import save_pause
from gpugrid.workers.control.fast_pause import SOCKET
from gpugrid.workers.control.messages import Pause, Reply, Request
from gpugrid.workers.process.channel import Channel
from gpugrid.workers.sensors.pace import SensorOrder

_ANSWER_S = 20.0


@contextlib.contextmanager
def socket_path(state: Path) -> Iterator[str]:
    """A name for the socket that fits the kernel's 108 bytes, however deep `state` lies."""
    descriptor = os.open(state, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET}"
    finally:
        os.close(descriptor)


def peer(sock: socket.socket) -> tuple[int, int]:
    """The PID and the user at the other end."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid


def connect(state: Path, kind: Any = Reply) -> Channel[Any] | None:
    """None if no agent runs there."""
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(_ANSWER_S)
    try:
        with socket_path(state) as path:
            sock.connect(path)
    except OSError as error:
        sock.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return None
        raise InputError(f"cannot reach the agent in {state}: {error.strerror}") from None
    return Channel(sock, kind)


def agent_pid(state: Path) -> int | None:
    if not (agent := connect(state)):
        return None
    with contextlib.closing(agent):
        return peer(agent.socket)[0]


def ask(state: Path, request: Request) -> Reply | None:
    """The agent's answer, or None if no agent runs there."""
    if not (agent := connect(state)):
        return None
    with contextlib.closing(agent):
        agent.send(request)
        answer: Reply | None = agent.wait()
        if answer is None:
            raise JobError(f"the agent in {state} does not answer; restart it")
    if answer.error:
        raise JobError(answer.error)
    return answer


def pause(state: Path, seconds: float | None) -> bool:
    """Returns once nothing of the grid's runs here. False if there was no agent to tell."""
    return _set_pause(state, math.inf if seconds is None else time.time() + seconds)


def resume(state: Path) -> bool:
    return _set_pause(state, None)


def _set_pause(state: Path, until: float | None) -> bool:
    if ask(state, Pause(until)):
        return True
    save_pause(state, until)
    # One that started just now may have read the file too early.
    return ask(state, Pause(until)) is not None


def keep_reporting(state: Path, report: Callable[[Channel[SensorOrder]], None]) -> None:
    """Run a sensor for the agent, and for each one that follows it."""
    while True:
        if agent := connect(state, SensorOrder):
            with contextlib.closing(agent):
                report(agent)
        time.sleep(1.0)
