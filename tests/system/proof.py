"""What the scripts that run inside a booted system share. It imports nothing of gpugrid's."""

import os
import subprocess
import time
import traceback

HOST = os.environ.get("HOST", "10.9.0.1")
ADDRESS = f"tls://{HOST}:8786"
AGENT = "gpugrid-agent.service"
LIMIT_S = int(os.environ.get("WAIT_S", 400))  # emulation is slow
SETTINGS = '[idle]\nafter = "3s"\nsettle = "1s"\ncpu_below = 100\nmemory_above = "64MiB"\n'

unmet = []


def sh(command, check=True):
    done = subprocess.run(command, shell=True, capture_output=True, text=True, cwd="/root")
    assert not (check and done.returncode), f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def expect(what, holds):
    print("ok " if holds else "NO ", what)
    if not holds:
        unmet.append(what)


def until(what, condition):
    deadline = time.monotonic() + LIMIT_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out: {what}"
        time.sleep(1)
    print("ok ", what)
    return value


def connect_the_lab():
    sh(f"ip link add lab type dummy; ip address add {HOST}/24 dev lab; ip link set lab up")


def make_a_pool(gpugrid, settings):
    """`gpugrid` is the command to use until `install` has put one on the path."""
    sh(f"{gpugrid} init --scheduler {ADDRESS}")
    sh(f"{gpugrid} install --head && gpugrid invite desk")
    sh(f"mkdir -p /etc/gpugrid; echo '{settings}' >/etc/gpugrid/config.toml")
    sh("gpugrid join desk.invite && gpugrid install")


def passes(step):
    try:
        step()
    except Exception:
        print(traceback.format_exc(), sh("journalctl -b --no-pager -n 40 -o short-monotonic"))
        return False
    return True


def prove(needed, steps):
    """Once `needed` has passed, every step runs, whatever became of the others."""
    if passes(needed) and all([passes(step) for step in steps]) and not unmet:  # noqa: C419
        print("PASSED")
