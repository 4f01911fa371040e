import pytest

from gpugrid import config
from gpugrid.errors import InputError


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.toml"


def test_a_flag_beats_a_variable_which_beats_the_file(file, monkeypatch):
    file.write_text('name = "file"\nwait = "1min"\n[idle]\nafter = "2s"\ncpu_below = 50')
    monkeypatch.setenv("GPUGRID_NAME", "variable")
    monkeypatch.setenv("GPUGRID_IDLE_AFTER", "3s")
    settings = config.load(file)
    assert (settings.name, settings.wait, settings.device) == ("variable", 60, "auto")
    assert (settings.idle.after, settings.idle.cpu_below) == (3, 50)
    assert config.load(file, name="flag").name == "flag"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_works_and_paths_start_from_it(file, encoding):
    file.write_bytes('name = "Büro"\r\nstate = "kept"\r\n'.encode(encoding))
    settings = config.load(file)
    assert (settings.name, settings.state) == ("Büro", file.parent / "kept")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[idle]\naftr = "1s"', "did you mean 'idle.after'"),
        ('after = "1s"', "did you mean 'idle.after'"),
        ("[idle]\nafter = 5min", "line 2"),
        ('[idle]\nafter = "soon"', "idle.after: 'soon' is not a time"),
        ('device = "gup"', "did you mean 'gpu'"),
        ("idle = 3", "is a section"),
        pytest.param("#" * 2**21, "over 1 MiB", id="huge"),
    ],
)
def test_a_wrong_file_is_refused_by_cause(file, text, message):
    file.write_text(text)
    with pytest.raises(InputError, match=message):
        config.load(file)
