from collections import Counter

import pytest

from gpugrid.client.summary import Summary, describe
from gpugrid.client.versions import mismatches


def summary(**spent):
    done = {"workers": Counter(a=1), "backends": Counter(cuda=1)}
    return Summary(seconds=10, bytes_in=10**9, **done, **spent)


@pytest.mark.parametrize(
    ("spent", "pace"),
    [
        ({"task_s": 10, "task_read_s": 2}, None),
        ({"task_s": 10, "task_read_s": 9}, "reading"),
        ({"task_s": 10, "task_write_s": 9}, "writing"),
        ({"task_s": 1, "read_s": 9, "network_bytes": 10**9}, "reading"),
        ({"task_s": 1, "network_bytes": 10**9}, "network"),
        ({"task_s": 1, "network_bytes": 10**9, "waited_s": 9}, None),
    ],
)
def test_what_set_the_pace(spent, pace):
    (job := summary(**spent)).find_pace(reads_file=True, writes_file=True)
    assert job.pace == pace


@pytest.mark.parametrize(("local", "advised"), [(10**9, True), (10**7, False)])
def test_running_locally_is_advised_only_where_it_is_faster(local, advised):
    text = "\n".join(
        describe(summary(pace="network", details={"local_bytes_per_s": local}).as_dict())
    )
    assert "the network set the pace, not the GPU" in text
    assert ("--scheduler local" in text) == advised


def test_a_package_that_differs_is_named_with_its_machines():
    old = {"numpy": "1.26.0", "no-such-package": "1.0"}
    (line,) = mismatches({"b": old, "a": old})
    assert line.startswith("numpy is 2.")
    assert "1.26.0 on a, b" in line
