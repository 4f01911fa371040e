"""Real writers, stopped at a known point of a save, and started again."""

import json
import textwrap
import threading
from unittest import mock

import pytest
from msgspec.structs import replace

from gpugrid.client.attempts import AttemptBook
from gpugrid.operations.run import checkpoints
from gpugrid.operations.run.operation import Run
from gpugrid.operations.run.plan import encode
from gpugrid.operations.run.saves import Habit
from gpugrid.protocol.attempts import PIECE_BYTES, Checkpoint, Log, NotSaved, Piece, Recall, Save
from tests.operations.run.conftest import busy_agent, table, tree
from tests.operations.run.test_project import write
from tests.pool import Process, site_with

PRELUDE = """
import os, sys, time
from pathlib import Path
ATTEMPT = int(os.environ["GPUGRID_ATTEMPT"])
def rest(): time.sleep(0.25)
def settle(): time.sleep(1)
def die(): rest(); os.kill(os.getpid(), 9)
"""

# On a busy machine any save can be slow, and the watcher would then skip the next.
NO_SKIPPING = """
import sys
if "gpugrid.runtime.reaper" in str(sys.orig_argv):
    from gpugrid.operations.run import watcher
    watcher._FREE_S = float("inf")
"""

WAITS = """
def wait_for_flag(name):
    while not (flag := Path({flags!r}, name)).exists(): time.sleep(0.01)
    flag.unlink()
def wait_for_save(): wait_for_flag("saved")
def wait_for_look():
    for _ in range(2):  # the worker looks at the folder each time it has passed on output
        os.write(2, b"ping\\n"); wait_for_flag("pinged")
"""


def resumed(run, project, script, *patterns, same="", options=()):
    """What the program prints, if it kills itself once and then runs again."""
    answer, flags = AttemptBook.answer, project.parent

    def flagging(book, message):
        if isinstance(message, Save):
            (flags / "saved").touch()
        elif isinstance(message, Log) and b"ping\n" in message.data:
            (flags / "pinged").touch()
        return answer(book, message)

    program = PRELUDE + WAITS.format(flags=str(flags)) + textwrap.dedent(script)
    write(project, {"go.py": program, "gone": "", "same": same})
    options += tuple(each for pattern in patterns for each in ("--checkpoint", pattern))
    with (
        mock.patch.object(AttemptBook, "answer", flagging),
        mock.patch.dict("os.environ", PYTHONPATH=site_with(flags, NO_SKIPPING)),
    ):
        status, out, err = run(*options, "--retries", 1, "-o", "out", "--", "python", "go.py")
    assert status == 0, err
    return out, err


@pytest.mark.long
def test_torch_save_caught_in_mid_write_is_not_taken_for_a_save(run, project):
    pytest.importorskip("torch")
    script = """
    import io, torch
    class Dying(io.FileIO):
        def write(self, data):
            if self.tell() > 1_000_000: wait_for_look(); die()
            return super().write(data)
    def state(step): return [torch.full((200_000,), step) for _ in range(3)]
    if ATTEMPT > 1:
        print([int(each[-1]) for each in torch.load("model.pt")])
    else:
        for _ in range(2):
            torch.save(state(2), "model.pt"); wait_for_look()
        wait_for_save(); settle()
        torch.save(state(3), Dying("model.pt", "w"))
    """
    out, err = resumed(run, project, script, "*.pt")
    assert (out, "failed on resuming" in err) == ("[2, 2, 2]\n", False)


def test_a_pause_between_two_files_is_not_taken_for_the_end_of_a_save(run, project):
    script = """
    if ATTEMPT > 1:
        print(os.path.exists("ck"))
        sys.exit()
    os.mkdir("ck"); Path("ck/model").write_text("1"); time.sleep(3.3); wait_for_look(); die()
    """
    assert resumed(run, project, script, "ck/")[0] == "False\n"


def test_a_save_is_taken_while_its_successor_is_open_and_without_that(run, project):
    script = """
    if ATTEMPT > 1:
        print(sorted(map(str, Path().glob("step-*"))))
        sys.exit()
    for step in range(3):
        file = open(f"step-{step}", "w")  # which closes the one before
        wait_for_look()
    settle(); wait_for_look(); die()
    """
    assert resumed(run, project, script, "step-*")[0] == "['step-0', 'step-1']\n"


def test_a_folder_written_file_by_file_comes_back_whole_or_not_at_all(run, project):
    script = """
    import shutil
    if ATTEMPT > 1:
        print(sorted(map(str, Path().glob("c*/*"))), os.readlink("latest"), Path("gone").exists())
        sys.exit()
    os.remove("gone")
    for step in (10, 20, 30):
        os.mkdir(folder := f"checkpoint-{step}")
        for name in ("model", "optimizer", "trainer"):
            if (step, name) == (30, "trainer"): wait_for_look(); die()
            wait_for_look(); Path(folder, name).write_text(name)
        os.symlink(folder, "new"); os.replace("new", "latest")
        shutil.rmtree(f"checkpoint-{step - 10}", ignore_errors=True)
    """
    names = [f"checkpoint-20/{each}" for each in ("model", "optimizer", "trainer")]
    out, _ = resumed(run, project, script, "checkpoint-*")
    assert out == f"{names} checkpoint-20 False\n"


@pytest.mark.parametrize("patterns", [["state.cpt"], ["*.cpt", "energies"]])
def test_a_renamed_file_comes_back_with_its_log_as_it_was_then(run, project, patterns):
    script = """
    if ATTEMPT > 1:
        print(Path("state.cpt").read_text(), Path("energies").read_text())
        sys.exit()
    with open("energies", "w", buffering=1) as log:
        for step in range(4):
            log.write(f"{step}"); log.flush()
            Path("next").write_text(str(step)); os.replace("next", "state.cpt"); wait_for_look()
        settle(); wait_for_look()
        log.write("unsaved"); log.flush(); wait_for_look(); die()
    """
    assert resumed(run, project, script, *patterns)[0] == "3 0123\n"


@pytest.mark.parametrize("ending", ["die()", "sys.exit(1)"])
def test_a_skipped_save_is_not_taken_later_with_newer_files_beside_it(run, project, ending):
    script = f"""
    if ATTEMPT > 1:
        print(Path("state").read_text(), Path("rows").read_text())
        sys.exit()
    with open("rows", "w") as rows:
        for step, wait in ("0", wait_for_save), ("1", wait_for_look):
            rows.write(step); rows.flush(); Path("state").write_text(step); wait(); rest()
        rows.write("2"); rows.flush(); settle(); settle(); {ending}
    """
    out, _ = resumed(run, project, script, "state", options=("--checkpoint-every", "2s"))
    assert out in ("0 0\n", "1 01\n")


def test_a_program_that_keeps_its_save_before_under_another_name_is_saved(run, project):
    script = """
    if ATTEMPT > 1:
        print([each.read_text() for each in sorted(Path().glob("*.cpt"))])
        sys.exit()
    for step in range(4):
        Path("next").write_text(str(step))
        if step: os.replace("state.cpt", "state_prev.cpt")
        os.replace("next", "state.cpt"); wait_for_look()
    settle(); wait_for_look(); die()
    """
    assert resumed(run, project, script, "*.cpt")[0] == "['3', '2']\n"


def test_an_old_save_is_still_newer_than_the_files_of_the_project(run, project):
    script = """
    if ATTEMPT > 1:
        print(max(["same", "state"], key=os.path.getmtime))
        sys.exit()
    Path("next").touch(); os.utime("next", (time.time() - 3600,) * 2)  # as after a long wait
    os.replace("next", "state"); wait_for_save(); die()
    """
    assert resumed(run, project, script, "state")[0] == "state\n"


def test_a_save_that_the_program_cannot_read_gives_way_to_the_one_before(run, project):
    script = """
    if ATTEMPT > 1:
        print(int(Path("state").read_text()))
        sys.exit()
    for text in ("1", "2", "nonsense"):
        Path("state").write_text(text); wait_for_save()
    die()
    """
    out, err = resumed(run, project, script, "state")
    assert (out, "so it began at the one before" in err) == ("2\n", True)
    assert table("out")[0]["attempts"] == "3"


def test_a_failed_task_leaves_its_last_save(run, project):
    # By a rename, since a file that was open at the last look is no save.
    shell = "echo 5 >next; mv next state; exit 1"
    status, _, _ = run("--checkpoint", "state", "--", "sh", "-c", shell)
    assert (status, tree("job-1/0")["checkpoint/state"]) == (3, "5\n")


def test_a_tasks_own_files_give_way_to_its_logs_and_its_last_save(run, project):
    shell = "echo 5 >next; mv next checkpoint; mkdir stdout.log; echo 6 >stdout.log/a; exit 1"
    assert run("--checkpoint", "checkpoint", "--", "sh", "-c", shell)[0] == 3
    wanted = {"checkpoint/checkpoint": "5\n", "own-checkpoint": "5\n", "own-stdout.log/a": "6\n"}
    assert tree("job-1/0").items() >= wanted.items()


def test_empty_folders_odd_names_and_absolute_links_come_back(run, project):
    script = """
    if ATTEMPT > 1:
        print(Path("latest").read_text(), os.listdir("step1"), os.path.exists(b"caf\\xe9"))
        sys.exit()
    os.mkdir("step1"); open(b"caf\\xe9", "w").close(); os.symlink(Path.cwd() / "[a] 0", "latest")
    Path("[a] 0").write_text("saved"); settle(); sys.exit(1)
    """
    write(project, {"go.py": PRELUDE + textwrap.dedent(script)})
    options = "--param", "name=[a] 0", "--checkpoint", "{name}", "--retries", 1
    assert run(*options, "--", "python", "go.py")[:2] == (0, "saved [] True\n")


def test_folders_of_the_project_that_were_removed_or_replaced_stay_so(run, project):
    script = """
    import shutil
    if ATTEMPT > 1:
        print(os.path.exists("todo"), os.readlink("data"), os.listdir("emptied"))
        sys.exit()
    shutil.rmtree("todo"); shutil.rmtree("data"); os.remove("emptied/a")
    os.symlink("emptied", "data"); Path("state").touch(); wait_for_save(); die()
    """
    write(project, {"todo/deep/a": "", "data/a": "", "emptied/a": ""})
    assert resumed(run, project, script, "state")[0] == "False emptied []\n"


def test_a_save_with_no_room_at_home_fails_and_the_task_goes_on(run, project, monkeypatch):
    script = """
    if ATTEMPT > 1:
        print(Path("state").read_text(), Path("other").read_text())
        sys.exit()
    Path("other").write_text("kept"); Path("state").write_text("too large"); wait_for_look()
    Path("state").write_text("small"); wait_for_save()
    Path("state").write_text("too large"); wait_for_look(); die()
    """
    answer = AttemptBook.answer

    def refusing(book, message):
        is_refused = isinstance(message, Piece) and message.data == b"too large"
        return NotSaved("the quota is used up") if is_refused else answer(book, message)

    monkeypatch.setattr(AttemptBook, "answer", refusing)
    out, err = resumed(run, project, script, "state")
    assert (out, "a checkpoint was not saved: the quota is used up" in err) == (
        "small kept\n",
        True,
    )


def test_the_pieces_of_a_save_travel_together_in_both_directions(run, project, monkeypatch):
    script = f"""
    state = b"".join(bytes([n]) * {PIECE_BYTES} for n in range(3))
    if ATTEMPT > 1:
        print(Path("state").read_bytes() == state)
        sys.exit()
    Path("state").write_bytes(state); wait_for_save(); die()
    """
    answer, together = Run._answer, threading.Barrier(3, timeout=30)

    def meeting(operation, message):
        if isinstance(message, Piece | Recall):
            together.wait()
        return answer(operation, message)

    monkeypatch.setattr(Run, "_answer", meeting)
    assert resumed(run, project, script, "state")[0] == "True\n"


def test_a_save_is_not_resumed_at_another_path(run, project, monkeypatch):
    script = """
    if ATTEMPT > 1:
        print(os.path.exists("state"))
        sys.exit()
    Path("state").touch(); wait_for_save(); die()
    """
    answer = AttemptBook.answer

    def moving(book, message):
        if isinstance(message, Save):
            index = replace(checkpoints.index_of(message.checkpoint), folder="/other")
            message = replace(message, checkpoint=replace(message.checkpoint, index=encode(index)))
        return answer(book, message)

    monkeypatch.setattr(AttemptBook, "answer", moving)
    out, err = resumed(run, project, script, "state")
    assert (out, "so it began afresh" in err) == ("False\n", True)


def test_a_checkpoint_of_version_1_is_restored(tmp_path):
    index = b"""{"links": {}, "removed": [], "empty_folders": ["plots"], "version": 1,
    "files": {"ck/a": {"pieces": ["p"], "written_ns": 5000000000, "is_program": false}},
    "habit": {"order": ["ck/a"], "is_known": true, "parts": [], "most_parts": 16}}"""
    restored = checkpoints.restore(Checkpoint(index, ("p",)), tmp_path, lambda _: iter([b"saved"]))
    assert (tree(tmp_path), restored.habit) == ({"ck/a": "saved"}, Habit())
    assert [(tmp_path / each).stat().st_mtime for each in ("ck", "ck/a")] == [5, 5]


def test_only_what_changed_is_sent(run, project, monkeypatch):
    script = f"""
    Path("table").write_bytes(os.urandom({PIECE_BYTES + 10}))
    for step in "abc":
        with open("table", "a") as table: table.write(step)
        Path("state").write_text(step); wait_for_save()
    """
    answer, sizes = AttemptBook.answer, []

    def counting(book, message):
        sizes.extend([len(message.data)] if isinstance(message, Piece) else [])
        return answer(book, message)

    monkeypatch.setattr(AttemptBook, "answer", counting)
    resumed(run, project, script, "state")
    assert sorted(sizes) == [1, 1, 1, 11, 12, 13, PIECE_BYTES]


def test_an_evicted_program_goes_on_at_another_desk(pool, project, tmp_path):
    script = """
    import json
    steps = json.loads(Path("state").read_text()) if ATTEMPT > 1 else []
    for step in range(len(steps), 4):
        steps.append(ATTEMPT)
        if step: Path("state").write_text(json.dumps(steps))
        if steps == [1, 1]: print("saved"); wait_for_flag("seen"); print("looked"); time.sleep(100)
    """
    program = PRELUDE + WAITS.format(flags=str(tmp_path)) + textwrap.dedent(script)
    write(project, {"go.py": program})
    options = "--scheduler", pool.address, "--checkpoint", "state", "-o", "out"
    with Process(tmp_path / "log", "submit", "run", *options, "--", "python", "go.py") as submit:
        submit.wait_for_log("saved\n")
        (tmp_path / "seen").touch()
        submit.wait_for_log("looked\n")
        (first := busy_agent(pool)).pause()
        try:
            assert submit.popen.wait(60) == 0
        finally:
            first.resume()
    assert json.loads(tree("out/0")["state"]) == [1, 1, 2, 2]
    assert table("out")[0]["worker"] != first.name
