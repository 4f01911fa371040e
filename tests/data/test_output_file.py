import os

import numpy as np
import pytest

from gpugrid.data.files import NotVisible
from gpugrid.data.output_file import OutputFile
from gpugrid.errors import InputError, JobError

LATE = np.frombuffer(b"late", np.uint8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out"


def test_an_unfinished_output_leaves_the_old_file_as_it_was(path):
    path.write_text("old")
    with OutputFile(path, force=True) as file:
        file.write(b"half")
        assert path.read_text() == "old"
    assert (os.listdir(path.parent), path.read_text()) == (["out"], "old")


def test_a_file_that_appears_meanwhile_stays_and_so_does_the_result(path):
    with OutputFile(path, force=False) as file:
        file.write(b"result")
        path.write_text("theirs")
        with pytest.raises(JobError, match="appeared"):
            file.commit()
    assert sorted(each.read_text() for each in path.parent.iterdir()) == ["result", "theirs"]


def test_two_jobs_cannot_write_one_output(path):
    with OutputFile(path, force=False), pytest.raises(InputError, match="another job"):
        OutputFile(path, force=True)


def test_a_worker_given_up_for_lost_cannot_touch_a_finished_output(path):
    with OutputFile(path, force=False) as file:
        file.reserve(4)
        running, starting = file.sink(0), file.sink(0)
        running.attach()
        file.write(b"good", 0)
        file.commit()
    with pytest.raises(JobError):
        running.write(0, LATE)
    with pytest.raises(NotVisible):
        starting.attach()
    running.detach()
    assert (os.listdir(path.parent), path.read_text()) == (["out"], "good")


def test_a_worker_of_a_killed_run_cannot_touch_the_next_runs_output(path):
    with OutputFile(path, force=False) as killed:
        killed.keep = True
        killed.reserve(4)
        (stray := killed.sink(0)).attach()
    with OutputFile(path, force=False) as file:
        file.write(b"good")
        with pytest.raises(JobError):
            stray.write(0, LATE)
        file.commit()
    stray.detach()
    assert path.read_text() == "good"
