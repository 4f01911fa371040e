"""Several inputs, or a folder of them, as one job."""

import json
import os
import shutil

import numpy as np
import pytest
import soundfile

from gpugrid.operations.fft.task import FftTask
from tests.signals import assert_close, noise, spectra


@pytest.fixture(autouse=True)
def night(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("night/late")
    for seed, name in enumerate(["a.cf32", "b.cf32", "late/a.cf32", ".hidden.cf32"]):
        (noise(640) + seed).tofile(f"night/{name}")


def listing(folder):
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(os.path.relpath(path, folder) for path in paths if "/." not in path)


def test_each_recording_of_a_folder_gets_its_own_outputs(submit, data):
    shutil.copytree(data / "sigmf", "night", dirs_exist_ok=True, copy_function=shutil.copyfile)
    os.chmod("night", 0o755)
    soundfile.write("night/b.flac", np.zeros(64), 8000)
    assert submit("fft night --size 64 -o night/out --axes night/out")[0] == 0
    stems = ["a", "b.cf32", "b.flac", "late/a", "sigmf_logo"]
    assert listing("night/out") == [stem + suffix for stem in stems for suffix in (".json", ".npy")]
    assert_close(np.load("night/out/late/a.npy"), spectra(noise(640) + 2, 64))


def test_inputs_of_one_name_do_not_share_an_output(submit):
    assert submit("fft night/a.cf32 night/late/a.cf32 --size 64 -o out")[0] == 0
    assert listing("out") == ["a.cf32.npy", "late/a.cf32.npy"]


def test_a_bad_file_fails_alone_wherever_it_breaks(submit):
    soundfile.write("night/ab.flac", np.random.default_rng(0).random(99999) - 0.5, 8000)
    with open("night/ab.flac", "r+b") as file:
        file.seek(50000)
        file.write(bytes(9999))
    with open("night/ac.wav", "w") as file:
        file.write("RIFF")
    status, out, err = submit("fft night missing.cf32 --size 64 --chunk 9KiB -o out --json")
    failed = [each["input"] for each in json.loads(out)["inputs"] if "error" in each]
    assert (status, failed) == (3, ["night/ab.flac", "night/ac.wav", "missing.cf32"])
    assert "night/ab.flac is damaged" in err
    assert listing("out") == ["a.npy", "b.npy", "late/a.npy"]
    assert submit("fft night --size 0 -o out")[0] == 2


def test_resume_skips_only_what_the_same_job_made(submit):
    submit("fft night --size 64 -o out")
    os.remove("out/a.npy")
    noise(64).tofile("night/b.cf32")
    status, out, err = submit("fft night --size 64 -o out --resume --json")
    assert [each.get("skipped") for each in json.loads(out)["inputs"]] == [None, None, True]
    assert (status, "out/b.npy exists" in err) == (3, True)
    submit("fft night --size 32 -o out --resume --force")
    assert np.load("out/late/a.npy").shape == (20, 32)


def test_resume_does_not_pass_over_a_plot_that_is_missing_or_drawn_otherwise(submit):
    submit("fft night/a.cf32 --size 64 -o out/")
    assert submit("fft night/a.cf32 --size 64 -o out --plot out --resume")[0] == 0
    assert os.path.exists("out/a.png")
    err = submit("fft night/a.cf32 --size 64 -o out --plot out --plot-db 0:9 --resume")[2]
    assert "out/a.png exists" in err


def test_an_output_never_replaces_an_input(refused):
    np.save("night/c.npy", np.ones(64))
    words = ["night/c.npy", "night/a.cf32", "--size", 64, "-o", "night", "--force"]
    assert "is an input" in refused(2, "submit", "fft", *words)


def test_a_search_names_the_file_of_each_hit(submit):
    for name, text in {"a": "needle", "late/b": "a needle, a needle", "c": "hay", "d": ""}.items():
        with open(f"night/{name}", "w") as file:
            file.write(text)
    hits = "night/a\t0\nnight/late/b\t2\nnight/late/b\t12\n"
    assert submit("search night --text needle")[:2] == (0, hits)
    assert submit("search night/a night/c --text needle --count")[1] == "night/a\t1\nnight/c\t0\n"
    assert submit("search night --text thread")[:2] == (1, "")
    status, out, _ = submit("search night/none night/a --text needle --json")
    assert (status, json.loads(out)["hits"]) == (3, [{"input": "night/a", "offset": 0}])
    submit("search night --text needle -o hits")
    assert np.load("hits/late/b.npy").tolist() == [2, 12]


def test_an_input_that_is_rewritten_fails_alone_and_leaves_nothing(submit, monkeypatch):
    def rewrite_b(task, context):
        if task.source.name.endswith("b.cf32") and task.first:
            with open("night/b.cf32", "r+b") as file:
                file.write(os.urandom(8))
        return perform(task, context)

    perform = FftTask.__call__
    monkeypatch.setattr(FftTask, "__call__", rewrite_b)
    status, _, err = submit("fft night --size 64 --chunk 512 -o out")
    assert (status, "b.cf32 changed" in err, "--resume" in err) == (3, True, False)
    assert listing("out") == ["a.npy", "late/a.npy"]


def test_a_map_takes_recordings(cli):
    soundfile.write("a.flac", stereo := np.arange(20).reshape(10, 2) / 32, 8000)
    with open("f.py", "w") as file:
        file.write("def double(x):\n    return 2 * x\n")
    done = cli("submit", "map", "f.py:double", "a.flac", "night/b.cf32", "-o", "out")
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.load("out/a.npy"), 2 * stereo.T)
    np.testing.assert_array_equal(np.load("out/b.npy"), 2 * (noise(640) + 1))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("fft --size 8 --axis 0", "fft --size 8 --axis 1"),
        ("filter --taps h.npy --axis 0", "filter --taps h.npy --axis 1"),
        ("filter --taps h.npy {one}", "correlate --templates h.npy --output full {one}"),
        ("correlate --templates h.npy {full}", "correlate --templates row.npy {full}"),
    ],
)
def test_resume_does_not_take_a_similar_job_for_the_same(submit, first, second):
    np.save("square.npy", noise(64).reshape(8, 8))
    np.save("h.npy", [1.0, 2.0, 1.0])  # its own reverse
    np.save("row.npy", [[1.0, 2.0, 1.0]])
    flags = {"one": "--axis 0 --channel 0", "full": "--axis 0 --channel 0 --output full"}
    assert submit(f"{first} square.npy -o out/".format(**flags))[0] == 0
    assert "square.npy exists" in submit(f"{second} square.npy -o out/ --resume".format(**flags))[2]


def test_a_name_that_another_keeps_whole_is_not_given_twice(submit):
    os.mkdir("logs")
    for at, name in enumerate(["syslog", "syslog.1", "syslog.1.old"]):
        with open(f"logs/{name}", "w") as file:
            file.write("." * at + "x")
    assert submit("search logs --text x -o hits --force")[0] == 0
    hits = {name: np.load(f"hits/{name}").item() for name in listing("hits")}
    assert hits == {"syslog.npy": 0, "syslog.1.npy": 1, "syslog.1.old.npy": 2}
