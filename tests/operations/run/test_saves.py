"""The watcher on real folders, with writers of many habits that it looks at between their steps."""

import contextlib
import hashlib
import os
import random
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpugrid.operations.run import checkpoints, watcher
from gpugrid.operations.run.files import WorkFolder

CLEAR = "remove", "ck"
# Each writer gives the steps of its save `n`. A name alone is a file that is written in place.
WRITERS = {
    "one file": lambda n, luck: ["ck/model.pt"],
    "in place": lambda n, luck: ["ck/model", "ck/optimizer", "ck/random"],
    "by rename": lambda n, luck: [*renamed("ck/model", ".tmp"), *renamed("ck/optimizer", ".tmp")],
    "by rename from any name": lambda n, luck: [
        *renamed("ck/a", "-next"),
        *renamed("ck/b", "-next"),
    ],
    "cleared first": lambda n, luck: [CLEAR, "ck/model", "ck/optimizer"],
    "settings, then saves": lambda n, luck: ["ck/settings"] * (n == 0) + ["ck/model", "ck/state"],
    "numbered parts": lambda n, luck: [f"ck/model_{each}.pt" for each in range(4)],
    "parts in any order": lambda n, luck: [f"ck/ckpt_{e}" for e in luck.sample(range(3), 3)],
    "parts by turns": lambda n, luck: [f"ck/{kind}{each}" for each in "12" for kind in "wb"],
    "new files": lambda n, luck: [f"ck/model-epoch{n}.pt", f"ck/optimizer-epoch{n}.pt"],
    "new parts": lambda n, luck: [f"ck/step_{n}_rank_{e}.pt" for e in luck.sample(range(3), 3)],
    "bare numbers, pruned": lambda n, luck: [f"ck/m{n}", f"ck/o{n}", *pruned("ck/m", "ck/o", n=n)],
    "Trainer": lambda n, luck: [
        ("folder", folder := f"ck/checkpoint-{n}"),
        *(f"{folder}/{each}" for each in ("model", "optimizer", "rng_0", "rng_1", "state")),
        *pruned("ck/checkpoint-", n=n),
    ],
    "best before last": lambda n, luck: [f"ck/epoch={n}.ckpt"] * is_best(n, luck) + ["ck/last"],
    "best after last": lambda n, luck: ["ck/last"] + ["ck/best"] * is_best(n, luck),
    "best comes late": lambda n, luck: ["ck/best"] * (n % 4 == 3) + ["ck/last"],
    "a row, then a save": lambda n, luck: [("append", "ck/rows.csv"), "ck/model", "ck/state"],
    "a save, then a row": lambda n, luck: ["ck/model", ("append", "ck/rows.csv")],
}


def renamed(name, suffix):
    return name + suffix, ("rename", name + suffix, name)


def pruned(*starts, n):
    return [("remove", f"{start}{n - 2}") for start in starts]


def is_best(n, luck):
    return n == 0 or luck.random() < 0.5


class Desk:
    """One attempt, on a clock that moves only when told, and the home of its saves."""

    def __init__(self, path, monkeypatch, patterns=("ck/",)):
        self.path, self.patterns, self.now_s = path, patterns, 1e9
        self.saves, self.pieces, self.times, self.sending_s = [], {}, {}, 0.0
        self.program = SimpleNamespace(
            writing=lambda _: {}, is_running=lambda: True, sharing_files=contextlib.nullcontext
        )
        monkeypatch.setattr(watcher, "time", SimpleNamespace(monotonic=lambda: self.now_s))
        self.begin()

    def begin(self):
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir()
        folder, resumed = WorkFolder(self.path), None
        if self.saves:
            resumed = checkpoints.restore(self.saves[-1], self.path, partial(map, self.pieces.get))
        scan = folder.scan
        folder.scan = lambda: self._dated(scan())
        self.watcher = watcher.CheckpointWatcher(folder, self.patterns, self._receive, resumed, 0)

    def do(self, step, n):
        verb, *names = ("write", step) if isinstance(step, str) else step
        path, *others = (self.path / name for name in names)
        path.parent.mkdir(parents=True, exist_ok=True)
        if verb == "rename":
            path.replace(*others)
        elif verb == "remove":
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        elif verb == "folder":
            path.mkdir()
        else:
            with open(path, verb[0]) as file:
                print(n, file=file)
            os.utime(path, (self.now_s, self.now_s))
        self.now_s += 0.001

    def pause(self, seconds):
        """With a look at its start and at its end."""
        for step_s in (0.01, seconds):
            self.now_s += step_s
            self.watcher.look(self.program)
        return []

    def saved(self):
        files = checkpoints.index_of(self.saves[-1]).files if self.saves else {}
        return {name: b"".join(map(self.pieces.get, each.pieces)) for name, each in files.items()}

    def held(self):
        files = filter(Path.is_file, self.path.rglob("*"))
        return {each.relative_to(self.path).as_posix(): each.read_bytes() for each in files}

    def _dated(self, listing):
        listing.files = {n: e._replace(touched_ns=e.written_ns) for n, e in listing.files.items()}
        return listing

    def _receive(self, pieces, checkpoint):
        self.pieces |= {hashlib.sha256(each).hexdigest(): each for each in pieces}
        self.saves.append(checkpoint)
        self.now_s += self.sending_s


def number_of_whole(saved, wholes, seed):
    """A whole save may have older ones beside it, or a temporary file of the next."""
    saved = {name: data for name, data in saved.items() if not name.endswith((".tmp", "-next"))}
    n = max(int(data.split()[-1]) for name, data in saved.items() if name != "ck/rows.csv")
    saved["ck/rows.csv"] = saved.get("ck/rows.csv", b"").partition(b"%d\n" % (n + 1))[0]
    assert n in wholes and saved.items() >= wholes[n].items(), (
        f"seed {seed}: half of save {n}: {saved}"
    )
    return n


@pytest.mark.parametrize("writer", WRITERS)
def test_only_whole_saves_are_taken_wherever_pauses_and_evictions_fall(
    writer, tmp_path, monkeypatch
):
    for seed in range(int(os.environ.get("SEEDS", 3))):
        luck, desk = random.Random(seed), Desk(tmp_path / "work", monkeypatch)
        # Either the pauses are anyhow, and no file is written twice between two looks; or they are
        # steady, and the watcher stalls for several saves. Every third seed misses no moment.
        pauses_s, is_steady = [0.1, 4, 100, 10_000], seed % 3 == 2
        within_s, between_s = luck.choices(pauses_s, k=2)
        n, reached, wholes, unseen = 0, -1, {}, []
        for _ in range(24):
            steps = WRITERS[writer](n, random.Random(f"{seed} {n}"))
            last_write = max(i for i, step in enumerate(steps) if step[0] != "remove")
            for index, step in enumerate(steps):
                is_due = step in unseen or step == CLEAR or len(unseen) > 2
                if is_due and not (is_steady and desk.saves):
                    unseen = desk.pause(0)
                desk.do(step, n)
                unseen.append(step)
                if index == last_write:
                    wholes[n] = {k: v for k, v in desk.held().items() if v.endswith(b"%d\n" % n)}
                steady_s = within_s if index < len(steps) - 1 else between_s
                pause_s = steady_s if is_steady else luck.choice(pauses_s)
                if seed % 3 == 0 or "any order" in writer or not n + index or luck.random() < 0.6:
                    unseen = desk.pause(pause_s)
                else:
                    desk.now_s += pause_s
                if desk.saves:
                    reached = number_of_whole(desk.saved(), wholes, seed)
                if luck.random() < 0.1 / len(steps):
                    desk.begin()
                    n = reached
                    break
            n += 1
        assert seed % 3 or "any name" in writer or reached >= 3, f"seed {seed}"


def test_after_a_slow_save_the_next_waits_ten_times_as_long(tmp_path, monkeypatch):
    desk = Desk(tmp_path / "work", monkeypatch, ("state",))
    desk.sending_s = 3.0
    for n in range(3):
        desk.do("state", n)
        desk.pause(8)
    assert desk.saved() == {"state": b"0\n"}
    desk.pause(4)
    assert (desk.saved(), len(desk.saves)) == ({"state": b"2\n"}, 2)


def run_saves(desk, writer, numbers, within_s=0.2, between_s=60):
    for n in numbers:
        for step in writer(n):
            desk.do(step, n)
            desk.pause(within_s)
        desk.pause(between_s)


def test_a_first_save_waits_for_the_second_and_later_attempts_need_only_one(tmp_path, monkeypatch):
    desk, writer = Desk(tmp_path / "work", monkeypatch), lambda n: ["ck/model", "ck/optimizer"]
    run_saves(desk, writer, [0], within_s=10, between_s=1e6)
    assert not desk.saves
    run_saves(desk, lambda n: ["ck/model"], [1])
    assert desk.saved() == {"ck/model": b"0\n", "ck/optimizer": b"0\n"}
    for n in (1, 2, 3):
        desk.begin()
        run_saves(desk, writer, [n], within_s=10, between_s=0)
        assert set(desk.saved().values()) == {b"%d\n" % n}


def test_a_first_look_that_comes_late_learns_no_order_from_what_it_finds(tmp_path, monkeypatch):
    desk = Desk(tmp_path / "work", monkeypatch)
    for n in range(4):
        desk.do("ck/model", n)
        desk.now_s += 10
        if n:
            desk.pause(0)
        desk.do("ck/optimizer", n)
        desk.now_s += 10
    assert not desk.saves


@pytest.mark.parametrize("order", [["ck/model", "ck/average"], ["ck/average", "ck/model"]])
def test_a_file_that_joins_every_later_save_is_placed_in_the_end(order, tmp_path, monkeypatch):
    run_saves(desk := Desk(tmp_path / "work", monkeypatch), lambda n: ["ck/model"], range(2))
    run_saves(desk, lambda n: order, range(2, 10))
    assert desk.saved() == dict.fromkeys(order, b"9\n")


@pytest.mark.parametrize(("pattern", "is_saved"), [("*.pt", False), ("model_#.pt", True)])
def test_a_bare_number_counts_saves_if_the_pattern_says_so(
    pattern, is_saved, tmp_path, monkeypatch
):
    desk = Desk(tmp_path / "work", monkeypatch, [pattern])
    run_saves(desk, lambda n: [f"model_{n}.pt"], range(3))
    assert desk.saved() == (desk.held() if is_saved else {})


@pytest.mark.parametrize(
    "order", ["settings model settings state", "note model state note", "model model state"]
)
def test_a_file_that_is_written_again_at_once_begins_no_save(order, tmp_path, monkeypatch):
    names = [f"ck/{each}" for each in order.split()]
    for seed in range(int(os.environ.get("SEEDS", 5))):
        luck, desk, wholes = random.Random(seed), Desk(tmp_path / "work", monkeypatch), [{}]
        for n in range(8):
            for index, name in enumerate(names):
                is_again = name in names[:index]
                desk.now_s += 60 if not index else 0 if is_again else luck.choice([0, 0.2, 4])
                desk.do(name, 10 * n + index)
                wholes += [desk.held()] * (index == len(names) - 1)
                if index == len(names) - 1 or not seed or luck.random() < 0.6:
                    desk.pause(0)
                assert desk.saved() in wholes, f"seed {seed}"
        assert seed or desk.saved() == wholes[-2]


def test_a_new_file_just_ahead_of_a_save_does_not_join_it_to_the_one_before(tmp_path, monkeypatch):
    desk = Desk(tmp_path / "work", monkeypatch)
    run_saves(desk, lambda n: ["ck/model", "ck/state"], [0])
    desk.do("ck/best", 1)
    for n in range(1, 5):
        for name in "ck/model", "ck/state":
            desk.do(name, n)
            desk.pause(4 if name == "ck/model" else 60)
            assert desk.saved().get("ck/model") == desk.saved().get("ck/state")
    assert desk.saved()
