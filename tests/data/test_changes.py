"""An input that changes under a job."""

import os
import time

import pytest

from gpugrid import Grid, JobError
from gpugrid.data.files import FileSource
from gpugrid.runtime.context import Context

SIZE = 2**22


def write_at(path, offset, data=b"\1" * 8):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def rewrite_and_hide_it(path):
    before = os.stat(path)
    write_at(path, 12_345)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


HARMFUL = {
    "rewritten": lambda path: write_at(path, 12_345),
    "rewritten under its old time": rewrite_and_hide_it,
    "rewritten and grown": lambda path: write_at(path, SIZE // 2, b"\1" * SIZE),
    "shortened": lambda path: os.truncate(path, SIZE - 1),
}
HARMLESS = {
    "grown": lambda path: write_at(path, SIZE),
    "protected": lambda path: os.chmod(path, 0o400),
    "moved": lambda path: os.rename(path, f"{path}.old"),
    "removed": os.unlink,
}


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "input.f32").write_bytes(bytes(SIZE))
    time.sleep(0.02)  # file times advance in steps
    return path


@pytest.mark.parametrize("change", [*HARMFUL, *HARMLESS])
def test_only_a_change_to_its_bytes_counts(path, change):
    source = FileSource(path)
    (HARMFUL | HARMLESS)[change](path)
    if change in HARMLESS:
        assert source.check_unchanged() is None
    else:
        with pytest.raises(JobError, match=r"changed during the job|shrank"):
            source.check_unchanged()


@pytest.mark.parametrize("change", ["rewritten", "grown"])
@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (lambda grid, path: grid.fft(path, 1024).shape, (SIZE // 4096, 513)),
        (lambda grid, path: grid.search(path, b"\0", count=True), SIZE),
    ],
    ids=["fft", "search"],
)
def test_a_job_fails_unless_its_input_only_grows(path, monkeypatch, job, expected, change):
    run = Context.run

    def change_first(*args, **options):
        (HARMFUL | HARMLESS)[change](path) if os.path.getsize(path) == SIZE else None
        return run(*args, **options)

    monkeypatch.setattr(Context, "run", change_first)
    with Grid(device="cpu") as grid:
        if change == "grown":
            assert job(grid, path) == expected
        else:
            with pytest.raises(JobError, match="changed during the job"):
                job(grid, path)
