import io
import os
import tarfile

import pytest

from gpugrid.config import Settings
from gpugrid.errors import InputError, JobError
from gpugrid.operations.run.describe import describe
from gpugrid.operations.run.options import RunOptions
from gpugrid.operations.run.plan import ORDER_FILE
from gpugrid.options import with_defaults

KEY = "-----BEGIN EC PRIVATE KEY-----\nMHcCAQEE\n-----END EC PRIVATE KEY-----\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def described(*command, **options):
    return describe(command or ["true"], [], [], {}, with_defaults(RunOptions, options), Settings())


def contents(blob):
    with tarfile.open(fileobj=io.BytesIO(blob.data)) as tar:
        files = (each for each in tar if each.isfile() and each.name != ORDER_FILE)
        return {each.name: tar.extractfile(each).read().decode() for each in files}


def test_ignored_files_keys_environments_and_old_results_stay_here(project, tmp_path, caplog):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "*.tmp\n", "outside": ""})
    kept = {".gitignore": "data/\r\n*.bin\r\nsolve\r\n", "a.py": "", "sub/.gitignore": "!*.bin"}
    kept |= {"sub/b.bin": "", "solve": "", "keys.py": KEY[:31]}
    results = "task,lr,state,exit_status,attempts,seconds,worker\n"
    left = dict.fromkeys(["data/x", "c.bin", "d.tmp", "sub/.git/x", "env/pyvenv.cfg", "id_rsa"], "")
    write(project, kept | left | {"desk.invite": KEY, "job-1/tasks.csv": results, ".env": "A=1"})
    (project / "out").symlink_to(tmp_path / "outside")
    (project / "sub/loop").symlink_to(project)
    (project / "same.py").symlink_to("a.py")
    submission = described("./solve", "c.bin")
    assert contents(submission.plan.program.project) == kept | {"same.py": ""}
    assert "7 files" in submission.note
    for said in ("looks like a key, as do 2 more", "out stays here", "c.bin does not travel"):
        assert said in caplog.text


def test_a_home_folder_or_a_large_one_is_refused(project, monkeypatch):
    write(project, {"big": "x" * 2000, "small": ""})
    with pytest.raises(InputError, match=r"largest files are big \(2\.0 KiB\)"):
        described(max_folder="1KiB")
    assert described(max_folder="1KiB", each="big").files.keys() == {"big"}
    monkeypatch.setenv("HOME", str(project))
    with pytest.raises(InputError, match="your home folder"):
        described()


def test_a_file_that_changes_before_its_task_is_cut_fails_the_job(project):
    write(project, {"a.txt": "1"})
    submission = described("cat", "{file}", each="*.txt")
    write(project, {"a.txt": "22"})
    with pytest.raises(JobError, match=r"a\.txt changed while the job ran"):
        submission.call(0)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--param", "lr"], "write it like lr=0.1,0.01"),
        (["--param", "a=1", "--param", "a=2"], "given twice"),
        (["--param", "task=1"], "gpugrid uses that name"),
        (["--params", "none.csv"], "No such file"),
        (["--each", "*.none"], "matches no file"),
        (["--input", "none"], "no file or folder"),
        (["--array", "0"], "--array is 0"),
        (["--array", "2000000"], "at most 1,000,000"),
        (["--time-limit", "soon"], "--time-limit: 'soon' is not a time"),
        (["--retries", "-1"], "--retries is -1"),
        (["--env", "NOT_SET_HERE"], "no such variable"),
        (["--env", "CUDA_VISIBLE_DEVICES=1"], "the grid sets it"),
        (["--checkpoint", "../x"], "names no files in the task's folder"),
        (["--environment", "none.txt"], "no file none.txt"),
        (["-o", ".."], "is not empty"),
    ],
)
def test_a_wrong_call_is_refused_in_one_line(project, refused, args, cause):
    assert cause in refused(2, "submit", "run", *args, "--", "true")
    assert not any(project.iterdir())


def test_a_task_sees_which_files_are_newer_so_that_make_builds_anew(run, project):
    for age, name in enumerate(["b", "c", "a"]):
        write(project, {name: ""})
        os.utime(name, (10**9 - age, 10**9 - age))
    assert run("--", "ls", "-At")[:2] == (0, "b\nc\na\n")
