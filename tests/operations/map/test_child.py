"""An embedded grid whose tasks run in a child process."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from gpugrid import Grid
from gpugrid.pipeline.cpu import CpuDevice
from tests.pool import wait_for


@pytest.fixture(scope="module")
def grid():
    with Grid(device="cpu", isolate=True) as grid:
        yield grid


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def interrupted_once(condition):
    def interrupt():
        wait_for(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_crash_fails_its_input_alone_and_the_next_child_gets_the_common_arguments(grid):
    def look_up(x, table):
        return ctypes.string_at(0) if x == 3 else table[x]

    shared = {"table": np.arange(100_000) * 2}
    results = list(grid.map(look_up, range(10), shared=shared, errors="return"))
    assert "input 3: it crashed its worker (signal 11" in str(results.pop(3))
    assert results == [0, 2, 4, 8, 10, 12, 14, 16, 18]


def test_other_kinds_of_job_run_there_too(grid):
    assert grid.fft(np.ones(64, np.complex64), 32)[:, 0].tolist() == [32, 32]
    assert grid.search(b"a needle", "needle").tolist() == [2]


def test_the_child_has_no_address_that_another_user_could_reach(grid):
    [pid] = grid.map(lambda _: os.getpid(), [0])
    assert pid != os.getpid()
    assert [each.laddr for each in psutil.Process(pid).net_connections("all")] == [""]


def test_a_call_that_no_one_waits_for_does_not_hold_up_the_next_job(grid, tmp_path):
    def sleep(seconds):
        (tmp_path / "begun").touch()
        time.sleep(seconds)

    with pytest.raises(KeyboardInterrupt), interrupted_once((tmp_path / "begun").exists):
        list(grid.map(sleep, [600]))
    assert list(grid.map(abs, [-1])) == [1]


def test_the_child_needs_no_main_guard_and_dies_with_a_killed_caller(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os\nfrom gpugrid import Grid\n"
        "def stuck(_):\n    print(os.getpid(), flush=True)\n    return sum(range(10**15))\n"
        "print('started', flush=True)\n"
        "list(Grid(device='cpu', isolate=True).map(stuck, [0]))\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], **pipes) as caller:
        try:
            pid = int(caller.stderr.readline())
        finally:
            caller.kill()
        wait_for(lambda: is_gone(pid), "the child's end")
        assert caller.stdout.read() == "started\n"


def test_after_a_broken_context_in_the_callers_process_the_work_moves_to_a_child(monkeypatch):
    """The fault is the hardware's part, and so is faked; test_gpu.py makes a real one."""
    caller, faults = os.getpid(), []
    monkeypatch.setattr(CpuDevice, "fault", lambda _: faults[0] if faults else None)

    def poke(x):
        if x == 3 and os.getpid() != caller:
            os.abort()
        if x == 3:
            faults.append("an illegal access")
        if faults and os.getpid() == caller:
            raise RuntimeError(faults[0])
        return x

    with Grid(device="cpu") as grid:
        results = list(grid.map(poke, range(10), errors="return"))
        assert results.pop(3).index == 3
        assert results == [0, 1, 2, 4, 5, 6, 7, 8, 9]
        assert grid.summary["chunks"] == 9
        [pid] = grid.map(lambda _: os.getpid(), [0])
    assert pid != caller
    assert is_gone(pid)
