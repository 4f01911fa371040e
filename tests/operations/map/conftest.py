import subprocess
import sys
import textwrap

import pytest

from tests.pool import Pool


@pytest.fixture(scope="package")
def pool(tmp_path_factory):
    with Pool(tmp_path_factory.mktemp("pool"), agents=["a", "b"]) as pool:
        yield pool


@pytest.fixture
def write(tmp_path):
    """Makes files below the test's folder, from a dict of their names and indented texts."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))

    return write


@pytest.fixture
def run_script(write, tmp_path):
    """Runs a script that must succeed, from the test's folder."""

    def run(text, *arguments):
        write({"script.py": text})
        command = [sys.executable, "script.py", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170)
        assert done.returncode == 0, done.stderr
        return done

    return run
