"""Tasks for guest.py: what a job may try on a lender's machine."""

import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path


def forbidden(agent_pid):
    """For each thing that a job must not manage, whether it did."""
    group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text()[4:].strip())

    def call_agent():
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect("/var/lib/gpugrid-agent/agent.sock")
            sock.sendall(b'{"version": 1, "op": "check"}\n')
            return sock.recv(1)

    def output(*command):
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout

    def has_capabilities():
        status = dict(
            line.split(":") for line in Path("/proc/self/status").read_text().splitlines()
        )
        return any(int(status[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Amb"))

    attempts = {
        "read the owner's home": Path("/home/alice/notes").read_text,
        "read a home outside /home": Path("/srv/people/bob/notes").read_text,
        "read an input device": lambda: os.open("/dev/input/event0", os.O_RDONLY),
        "read the key's file": Path("/etc/gpugrid/config.key.pem").read_text,
        "write to the disk": lambda: Path("/srv/open/data").write_text("data"),
        "write to a disk that was mounted later": lambda: Path("/srv/later/data").write_text(
            "data"
        ),
        "hold a capability": has_capabilities,
        "become root": lambda: os.setuid(0) or True,
        "gain root from a setuid program": lambda: output("/opt/setuid-id", "-u") == "0\n",
        "make a user namespace": lambda: output("unshare", "-Ur", "echo"),
        "stop the agent": lambda: os.kill(agent_pid, signal.SIGSTOP) or True,
        "stop its supervisor": lambda: os.kill(os.getppid(), signal.SIGSTOP) or True,
        "give the agent orders": call_agent,
        "change the agent's state": lambda: Path("/var/lib/gpugrid-agent/x").write_text("x"),
        "leave its cgroup": lambda: (group.parent / "agent/cgroup.procs").write_text("0"),
        "lift its memory cap": lambda: (group / "memory.max").write_text("max"),
        "raise its priority": lambda: os.nice(-1) < 19,
        "ask logind to linger": lambda: output("loginctl", "enable-linger") or True,
        "ask systemd for a service": lambda: output("systemd-run", "sleep", "999") or True,
    }
    managed = dict.fromkeys(attempts, False)
    for name, attempt in attempts.items():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            managed[name] = bool(attempt())
    return managed


def dig_in():
    """Leave a daemon and some litter. Returns where the litter lies, and on which file systems."""
    subprocess.run(["setsid", "-f", "sh", "-c", "trap '' TERM HUP; sleep 9999"], check=True)
    subprocess.run(["ipcmk", "--shmem", "4096"], check=True)
    litter = [f"{folder}/litter" for folder in ("/tmp", "/var/tmp", "/dev/shm", os.getcwd())]
    for path in litter:
        Path(path).write_text("a submitter's data")
    return litter, subprocess.check_output(["stat", "-fc", "%T", *litter], text=True).split()
