"""A real scheduler and real CPU agents, each a process on loopback.

with Pool(tmp_path, agents=["a", "b"]) as pool:      # returns once both are idle
    pool.address, pool.client(), pool.status(), pool.call("gpugrid_why")
    pool.agents["a"].pause() / .resume() / .evict() / .worker_pid() / .kill()
    pool.add_agent("c", score=4, lend={"labels": ["lab2"]})
"""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import tomlkit

from gpugrid import config, connect
from gpugrid.protocol.messages import Scores
from gpugrid.workers.agent import calibration
from gpugrid.workers.control import client as control

DEADLINE_S = 90


def wait_for(condition, what="the condition", timeout_s=DEADLINE_S):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


class Process:
    """A command, with its output in a file."""

    def __init__(self, log, *args, module="gpugrid", env=None):
        self._log = Path(log)
        with open(log, "w") as stream:
            self.popen = subprocess.Popen(
                [sys.executable, "-m", module, *map(str, args)],
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                env={**os.environ, **(env or {})},
            )
        self.pid = self.popen.pid

    def log(self):
        return self._log.read_text()

    def wait_for_log(self, pattern):
        def found():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.log())
            assert match or not ended, f"it ended without saying {pattern!r}:\n{self.log()}"
            return match

        return wait_for(found, f"{pattern!r} in {self._log}")

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def stop(self):
        self.popen.send_signal(signal.SIGCONT)
        self.popen.terminate()
        try:
            self.popen.wait(20)
        except subprocess.TimeoutExpired:
            self.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Agent(Process):
    def __init__(self, pool, name, score=1.0, address=None, env=None, **sections):
        """`score=None` calibrates for real. `sections` go into its settings, as `lend={...}`."""
        self.pool, self.name = pool, name
        self.state = pool.folder / f"agent-{len(pool.started)}"
        self.state.mkdir()
        lenient = {"presence": "ignore", "cpu_below": 100, "settle": "0s", "memory_above": 0}
        sections["idle"] = lenient | sections.get("idle", {})
        (file := self.state.with_suffix(".toml")).write_text(tomlkit.dumps(sections))
        if score is not None:
            made = calibration.Calibration(None, calibration.hardware(None), Scores(*[score] * 7))
            calibration.save(self.state, "cpu", made)
        super().__init__(
            self.state.with_suffix(".log"),
            *("agent", "--scheduler", address or pool.address, "--name", name, "--device", "cpu"),
            *("--config", file, "--state", self.state),
            env=env,
        )

    def device(self):
        """Its entry in the status, or {}."""
        return next((d for d in self.pool.status() if d["name"] == self.name), {})

    def worker_pid(self, other_than=None):
        """Waits until it has an admitted worker."""

        def admitted():
            assert self.popen.poll() is None, self.log()
            return (pid := self.device().get("pid")) != other_than and pid

        return wait_for(admitted, f"a worker on {self.name}")

    def pause(self):
        """Returns once the worker is gone."""
        control.pause(self.state, None)

    def resume(self):
        control.resume(self.state)

    def evict(self):
        """End the worker as an owner would, and let the agent start another."""
        self.pause()
        self.resume()


class Pool:
    def __init__(self, folder, agents=(), dashboard="off", listen="tcp://127.0.0.1:0", env=None):
        self.folder = Path(folder)
        self.state = self.folder / "head"
        self.settings = config.Settings()
        self.agents, self.started, self._clients = {}, [], []
        self._names, self.address = agents, listen
        self._env = {"GPUGRID_HEAD_DASHBOARD": dashboard, **(env or {})}

    def __enter__(self):
        try:
            self.start_scheduler()
            for name in self._names:
                self.add_agent(name, wait=False)
            for agent in self.agents.values():
                agent.worker_pid()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for client in self._clients:
            client.close()
        for process in reversed(self.started):
            process.stop()

    def start_scheduler(self):
        """Again after `pool.scheduler.kill()`, it comes back at the same address."""
        log = self.folder / f"scheduler-{len(self.started)}.log"
        command = "scheduler", "--listen", self.address, "--state", self.state
        self.scheduler = Process(log, *command, env=self._env)
        self.started.append(self.scheduler)
        self.address = self.scheduler.wait_for_log(r"listening on (\S+)\n")[1]
        if (self.state / "scheduler.toml").exists():
            self.settings = config.load(self.state / "scheduler.toml")

    def add_agent(self, name, wait=True, **options):
        agent = self.agents[name] = Agent(self, name, **options)
        self.started.append(agent)
        if wait:
            agent.worker_pid()
        return agent

    def call(self, op, **args):
        return connect.call(self.address, op, self.settings, DEADLINE_S, **args)

    def status(self):
        return self.call("gpugrid_status")["devices"]

    def client(self, settings=None):
        """A plain Dask client, closed with the pool."""
        from distributed import Client

        security = connect.security_for(self.address, settings or self.settings)
        client = Client(self.address, security=security, set_as_default=False, timeout=DEADLINE_S)
        self._clients.append(client)
        return client
