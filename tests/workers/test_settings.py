from datetime import datetime

import pytest

from gpugrid import config
from gpugrid.config.hours import parse_hours
from gpugrid.errors import InputError


@pytest.mark.parametrize(
    ("hours", "inside", "outside"),
    [
        (
            "Mon-Fri 19:00-07:00",
            ["1 19:00", "2 06:59", "6 06:00"],
            ["1 06:00", "2 07:00", "6 20:00"],
        ),
        ("sat, sunday", ["6 00:00", "7 23:59"], ["1 00:00", "5 23:59"]),
        ("Fri–Mon", ["1 12:00", "7 12:00"], ["2 12:00"]),
        ("Sun 22 - 6; Wed 0:00-24:00", ["1 05:00", "3 23:59"], ["7 05:00", "4 00:00"]),
    ],
)
def test_opening_hours_cover(hours, inside, outside):
    for moment in inside + outside:  # 1 January 2024 is a Monday
        clock = datetime.strptime(f"2024-01-{moment}", "%Y-%m-%d %H:%M")
        assert any(span.covers(clock) for span in parse_hours(hours)) == (moment in inside)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[idle]\nhours = ["Mon 25:00-26:00"]', "Mon-Fri 19:00-07:00"),
        ('[idle]\nhours = "nights"', "Mon-Fri 19:00-07:00"),
        ("[idle]\ncpu_below = 101", "up to 100"),
        ("[idle]\ncpu_below = true", "percentage"),
        ('[idle]\npresence = "headles"', "did you mean 'headless'"),
        ('[idle]\nafetr = "5min"', "did you mean 'idle.after'"),
        ('[idle]\nafter = "-1s"', "not a time"),
        ("[idle]\nblock = {a = 1}", "list of names"),
        ("[idle]\nblock = [[1]]", "list of names"),
        ("[lend]\nvram = 8", "256MiB or more"),
        ("[lend]\nthreads = 0", "whole number"),
        ('[lend]\nports = "9000-8000"', "range of ports"),
    ],
)
def test_a_bad_setting_is_refused_with_the_fix(tmp_path, text, words):
    (file := tmp_path / "config.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        config.load(file)


def test_settings_as_people_write_them(tmp_path, monkeypatch):
    (file := tmp_path / "config.toml").write_text(
        '[idle]\ncpu_below = "20 %"\nblock = "steam, obs"\n[lend]\ngpus = 0\nports = [9000, 9003]'
    )
    monkeypatch.setenv("GPUGRID_LEND_SHARE_NAMES", "Yes")
    idle, lend = config.load(file).idle, config.load(file).lend
    assert (idle.cpu_below, idle.block) == (20, ("steam", "obs"))
    assert (lend.gpus, lend.ports, lend.share_names) == (("0",), range(9000, 9004), True)
