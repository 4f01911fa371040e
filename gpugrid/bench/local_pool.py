"""A scheduler and an agent in processes of their own on this machine, for a benchmark."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gpugrid.config import Settings
from gpugrid.connect import call
from gpugrid.errors import JobError
from gpugrid.processes import die_with_parent

T = TypeVar("T")

ALWAYS_IDLE = '[idle]\npresence = "ignore"\ncpu_below = 100\nsettle = "0s"\n'
GPUGRID = (sys.executable, "-m", "gpugrid")


@dataclass(frozen=True)
class LocalPool:
    address: str
    folder: Path  # removed with the pool
    state: Path  # the agent's
    agent_pid: int


def wait_for(found: Callable[[], T | None], what: str, limit_s: float = 90.0) -> T:
    deadline = time.monotonic() + limit_s
    while not (value := found()):
        if time.monotonic() > deadline:
            raise JobError(f"gave up waiting for {what} after {limit_s:.0f} s")
        time.sleep(0.002)
    return value


@contextlib.contextmanager
def running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """A child that ends with the block, or with this process."""
    variables = {name: value for name, value in os.environ.items() if "GPUGRID_" not in name}
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        variables.pop(name, None)
    variables["GPUGRID_HEAD_DASHBOARD"] = "off"
    with open(log, "ab") as output:
        child = subprocess.Popen(
            command,
            stdout=output,
            stderr=output,
            env=variables,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
    try:
        yield child
    finally:
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(10)
        child.kill()
        child.wait()


@contextlib.contextmanager
def local_pool(device: str, settings: str = ALWAYS_IDLE) -> Iterator[LocalPool]:
    """Yields once a worker has joined. `settings` is the agent's TOML."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpugrid-bench-")))
        (config := folder / "config.toml").write_text(settings)
        log, state = folder / "log", folder / "agent"
        head = ["scheduler", "--listen", address, "--state", str(folder / "scheduler")]
        desk = ["agent", "--scheduler", address, "--state", str(state), "--device", device]
        children = [
            stack.enter_context(running([*GPUGRID, *words, "--config", str(config)], log))
            for words in (head, desk)
        ]

        def has_worker() -> bool:
            if any(child.poll() is not None for child in children):
                raise JobError("the pool did not start")
            time.sleep(0.1)
            with contextlib.suppress(JobError):
                return any(
                    each["pid"] for each in call(address, "gpugrid_status", Settings())["devices"]
                )
            return False

        try:
            wait_for(has_worker, "a worker")
            yield LocalPool(address, folder, state, children[1].pid)
        except JobError as error:
            lines = log.read_text().splitlines()
            refusals = [line for line in lines if line.startswith("gpugrid: ")]
            said = refusals[-1].removeprefix("gpugrid: ") if refusals else " | ".join(lines[-4:])
            raise JobError(f"{error}: {said}") from None
