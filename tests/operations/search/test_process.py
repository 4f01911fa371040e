import os
import subprocess
import sys

import pytest

from gpugrid.errors import InputError


def test_markers_are_found_at_their_addresses(grid, child):
    assert grid.search(pattern=child.marker, pid=child.pid).tolist() == child.markers
    assert grid.summary["unreadable_pages"] >= 1 + 8


def test_a_changing_value_is_narrowed_to_its_address(grid, child):
    first = grid.search(pid=child.pid, type="i32", where="v > 900_000_000")
    assert len(first) > 100
    child.set_score(-123456789)
    second = grid.search(pid=child.pid, type="i32", where="v == -123456789", within=first)
    assert second.tolist() == [child.score_address]


def test_a_process_that_has_ended(grid, child):
    child.popen.kill()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    with pytest.raises(InputError, match=r"has exited|Permission denied"):
        grid.search(pattern="x", pid=child.pid)
    child.popen.wait()
    with pytest.raises(InputError, match="there is no process"):
        grid.search(pattern="x", pid=child.pid)


def test_a_permission_error_is_explained(child):
    if os.geteuid() != 0:
        pytest.skip("only root can become another user")
    code = "from gpugrid.readers.process import *; os.setuid(65534); ProcessMemory(%d)"
    done = subprocess.run([sys.executable, "-c", code % child.pid], capture_output=True, text=True)
    assert "Permission denied; you may not trace another user's process" in done.stderr
