"""The embedded grid is a good guest in the caller's process."""

import asyncio
import os
import subprocess
import sys

import numpy as np
import pytest

from gpugrid import Grid, InputError, JobError

SCRIPT = """
import sys
import numpy, psutil
from gpugrid import Grid

grid = Grid(device=sys.argv[1])
print(grid.fft(numpy.ones(4), 4)[0, 0].real)
me = psutil.Process()
print(me.net_connections("inet"), me.children(recursive=True))
"""


def test_an_unguarded_script_opens_no_port_starts_no_child_and_leaves_no_file(tmp_path, device):
    (tmp_path / "workers.py").write_text("raise SystemExit('a namesake was imported')")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (scratch := tmp_path / "tmp").mkdir()
    done = subprocess.run(
        [sys.executable, script, device],
        env={**os.environ, "TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "4.0\n[] []\n", "")
    assert list(scratch.iterdir()) == []


def test_it_works_inside_a_running_event_loop_as_in_a_notebook():
    async def cell():
        with Grid(device="cpu") as grid, Grid(device="cpu") as second:
            return grid.fft(np.ones(4), 4), second.fft(np.ones(2), 2)

    assert [rows.tolist() for rows in asyncio.run(cell())] == [[[4, 0, 0]], [[2, 0]]]


def test_a_need_that_this_machine_cannot_meet_fails_instead_of_waiting():
    with Grid(device="cpu", require="vram >= 8GiB") as grid, pytest.raises(JobError, match="vram"):
        grid.fft(np.ones(4), 4)
    with pytest.raises(InputError, match="closed"):
        grid.fft(np.ones(4), 4)
