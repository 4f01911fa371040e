"""A submitter's code on a pool: its own processes, their output, and their end."""

import gc
import logging
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import warnings

import numpy as np
import psutil
import pytest

from gpugrid import Grid
from tests.operations.map.test_child import is_gone
from tests.pool import wait_for


def test_the_next_submitter_inherits_nothing_and_a_closed_grid_leaves_nothing(pool):
    def make_a_mess(_):
        np.random.seed(0)
        os.chdir("/")
        os.environ["LEFT_OVER"] = "yes"
        warnings.simplefilter("error")
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        return os.getpid(), child.pid, tempfile.mkstemp()[1]

    def look(_):
        warnings.warn("harmless", stacklevel=1)
        assert gc.isenabled()
        return os.getcwd(), os.environ.get("LEFT_OVER"), np.random.rand(), os.getpid()

    with Grid(pool.address, require="name == 'a'") as first:
        [(process, child, file)] = first.map(make_a_mess, [0])
        with Grid(pool.address, require="name == 'a'") as second:
            [(folder, variable, draw, pid)] = second.map(look, [0])
            assert [each[-1] for each in second.map(look, [0])] == [pid]  # it stays warm
        assert (folder != "/", variable) == (True, None)
        assert draw != np.random.RandomState(0).rand()
        assert not is_gone(child)
    wait_for(lambda: is_gone(process) and is_gone(child) and not os.path.exists(file), timeout_s=20)


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL], ids=["cancelled", "lost"])
def test_endless_calls_and_their_children_end_with_the_client(pool, tmp_path, blow):
    script = f"""
        import os, subprocess
        from gpugrid import Grid

        def endless(_):
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            open(f"{tmp_path}/{{os.getpid()}}-{{child.pid}}", "w").close()
            return sum(range(10**15))  # holds the GIL

        list(Grid("{pool.address}", require="name == 'a'").map(endless, [0]))
    """
    worker = pool.agents["a"].worker_pid()
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as client:
        [mark] = wait_for(lambda: os.listdir(tmp_path))
        assert pool.agents["a"].device()["state"] == "working"
        client.send_signal(blow)
    wait_for(lambda: all(is_gone(int(pid)) for pid in mark.split("-")), timeout_s=20)
    wait_for(lambda: pool.agents["a"].device()["state"] == "idle")
    assert pool.agents["a"].worker_pid() == worker


def seeded_draw(seed):
    np.random.seed(seed)
    time.sleep(0.02)
    return np.random.rand()


def test_calls_that_seed_the_global_generator_equal_a_loop(pool, caplog):
    expected = [np.random.RandomState(seed).rand() for seed in range(16)]
    with Grid(pool.address) as grid:
        assert list(grid.map(seeded_draw, range(16))) == expected
    with Grid("local", device="cpu") as grid:
        assert list(grid.map(lambda seed: seeded_draw(seed), range(16))) == expected
        generator, draws = np.random.default_rng(0), np.random.default_rng(0).random(300)
        assert list(grid.map(lambda _: generator.random(), range(300))) == list(draws)
    assert not caplog.text


def test_what_a_call_says_reaches_the_submitter_marked_and_bounded(pool, capsys):
    def talk(x):
        print("printed", x, "\x1b[2J")
        warnings.warn(f"warned {x}", stacklevel=1)
        logging.getLogger("mine").warning("logged %d", x)
        subprocess.run(["echo", "echoed", str(x)], check=True)
        print("no end of line", x, end="")

    with Grid(pool.address) as grid:
        list(grid.map(talk, range(6)))
        lines = capsys.readouterr().err.splitlines()
        for x in range(6):
            said = "\n".join(line for line in lines if line.startswith(f"input {x}: "))
            for words in "printed", "warned", "logged", "echoed", "no end of line":
                assert f"{words} {x}" in said
            assert "\x1b" not in said
        assert list(grid.map(lambda _: print("noise\n" * 10**6), [0])) == [None]
    text = capsys.readouterr().err
    assert "some is left out" in text
    assert len(text) < 10**6


def test_output_comes_while_the_call_runs(pool, tmp_path, monkeypatch):
    def wait_to_be_heard(_):
        print("are you there?")
        return wait_for((tmp_path / "heard").exists, timeout_s=30)

    monkeypatch.setattr(sys.stderr, "write", lambda text: (tmp_path / "heard").write_text(text))
    with Grid(pool.address) as grid:
        assert list(grid.map(wait_to_be_heard, [0])) == [True]
    assert (tmp_path / "heard").read_text() == "input 0: are you there?\n"


def test_a_calls_last_words_wait_for_a_slow_submitter(pool, tmp_path, monkeypatch):
    def talk(_):
        print("first")
        wait_for((tmp_path / "heard").exists, timeout_s=30)
        print("last")

    def hear_slowly(text):
        (tmp_path / "heard").touch()
        time.sleep(0 if heard else 1.5)
        heard.append(text)

    heard = []
    monkeypatch.setattr(sys.stderr, "write", hear_slowly)
    with Grid(pool.address) as grid:
        list(grid.map(talk, [0]))
    assert heard == ["input 0: first\n", "input 0: last\n"]


def test_a_file_that_a_call_redirects_its_output_to_holds_only_that(pool, tmp_path):
    def redirect(_):
        os.dup2(os.open(tmp_path / "log", os.O_WRONLY | os.O_CREAT), 2)
        os.write(2, b"mine")

    with Grid(pool.address) as grid:
        list(grid.map(redirect, [0]))
    assert (tmp_path / "log").read_bytes() == b"mine"


def test_work_goes_on_behind_a_long_call(pool, tmp_path):
    def first_waits_for_last(x):
        if x == 199:
            (tmp_path / "last").touch()
        return x or wait_for((tmp_path / "last").exists, timeout_s=60) - 1

    with Grid(pool.address) as grid:
        assert list(grid.map(first_waits_for_last, range(200))) == list(range(200))
        (tmp_path / "last").unlink()
        indices = []
        for index, result in grid.map_unordered(first_waits_for_last, [0, 5, 6]):
            indices.append(index)
            assert result == [0, 5, 6][index]
            if len(indices) == 2:
                (tmp_path / "last").touch()
    assert (sorted(indices), indices[-1]) == ([0, 1, 2], 0)


def test_a_process_keeps_the_common_arguments_of_only_its_last_jobs(pool):
    def resident(_, table):
        return psutil.Process().memory_info().rss

    with Grid(pool.address, require="name == 'b'") as grid:
        sizes = [
            next(grid.map(resident, [0], shared={"table": np.full(20 * 2**20, n, np.uint8)}))
            for n in range(12)
        ]
    assert sizes[-1] - sizes[3] < 4 * 20 * 2**20
