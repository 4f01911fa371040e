import functools
import gc
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background jobs ignore Ctrl-C, and so would the processes that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

# OpenBLAS's idle threads would spin in every process, doubling the CPU time of importing NumPy.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# The files of each of these folders that need a pool share one, and so one pytest process.
SHARING_A_POOL = "tests/operations/map/", "tests/operations/run/", "tests/roles/"

gc.set_threshold(10_000)  # as in the command line


@functools.cache
def has_gpu():
    # Asked in a child, so that the test process holds no CUDA context unless a test makes one.
    probe = "import cupy; cupy.zeros(1)"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """For --dist=loadgroup: a file runs in one process, and those that start a pool run first."""
    if not hasattr(config, "workerinput"):
        return
    places = {}
    for file in {item.path for item in items}:
        name = file.relative_to(config.rootpath).as_posix()
        has_pool = bool(re.search(r'Pool\b|\bpool\.\w|"pool"', file.read_text()))
        folder = has_pool and name.startswith(SHARING_A_POOL) and name.rpartition("/")[0]
        places[file] = not folder, not has_pool, folder or name, name
    items.sort(key=lambda item: places[item.path])
    for item in items:
        item.add_marker(pytest.mark.xdist_group(places[item.path][2]))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through every module and test


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no GPU")
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("pass --long")


@pytest.fixture(autouse=True)
def unchanged_process():
    """What a command changes in its process must not reach later tests, whose order varies."""
    interval, package = sys.getswitchinterval(), sys.modules.get("tests")
    with mock.patch.object(gc, "freeze"):
        yield
    log = logging.getLogger("gpugrid.client")
    log.handlers, log.propagate = [], True
    sys.setswitchinterval(interval)
    # Installing a submitter's modules in this process unloads the tests' own.
    assert package in (None, sys.modules.get("tests")), "the package `tests` was unloaded"


@pytest.fixture(scope="session", autouse=True)
def own_settings(tmp_path_factory):
    """Keep every test away from the settings, state and grid of whoever runs it."""
    home = tmp_path_factory.mktemp("settings")
    (home / "empty.toml").touch()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("GPUGRID_")]:
            patch.delenv(name)
        patch.setenv("GPUGRID_CONFIG", str(home / "empty.toml"))
        patch.setenv("XDG_CONFIG_HOME", str(home / "config"))
        patch.setenv("XDG_STATE_HOME", str(home / "state"))
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of public recordings and disk images beside the checkout."""
    if not DATA.is_dir():
        pytest.skip("the public sample files are absent")
    return DATA


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def cli():
    """Run the command line in a real process."""

    def run(*args, **options):
        options = {"text": True, "timeout": 120, **options}
        command = [sys.executable, "-m", "gpugrid", *map(str, args)]
        return subprocess.run(command, capture_output=True, **options)

    return run


@pytest.fixture
def in_process(monkeypatch, capfd):
    """Run the command line in this process, which is quick. Gives its status, stdout and stderr."""
    from gpugrid.cli import main

    def run(*words):
        logging.getLogger("gpugrid.client").handlers = []
        monkeypatch.setattr(sys, "argv", ["gpugrid", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capfd.readouterr()

    return run


@pytest.fixture
def refused(in_process):
    """Run a command that must fail in one line."""

    def run(status, *words):
        code, out, err = in_process(*words)
        assert (code, out, err.count("\n")) == (status, "", 1), err
        return err

    return run


@pytest.fixture(scope="module")
def grid(device):
    """An embedded grid on each back end."""
    from gpugrid import Grid

    with Grid(device=device) as grid:
        yield grid


@pytest.fixture(scope="module")
def engine(device):
    from gpugrid.pipeline.engine import Engine, EngineOptions

    with Engine(EngineOptions("cuda" if device == "gpu" else "cpu", threads=4)) as engine:
        yield engine
