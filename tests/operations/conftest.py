import logging
import sys

import pytest


@pytest.fixture
def submit(monkeypatch, capfd):
    """Run `gpugrid submit` in this process, which is quick. Gives its status, stdout and stderr."""
    from gpugrid.cli import main

    log = logging.getLogger("gpugrid.client")
    monkeypatch.setattr(log, "propagate", True)

    def run(words):
        monkeypatch.setattr(log, "handlers", [])
        monkeypatch.setattr(sys, "argv", ["gpugrid", "submit", *words.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capfd.readouterr()

    return run
