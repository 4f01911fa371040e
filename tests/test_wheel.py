import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = "gpugrid", "workers", "scheduler_plugins", "deploy"


def test_a_wheel_built_from_the_source_archive_holds_every_file_and_runs(tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(tmp_path / "site")
    assert packed == {
        "gpugrid/" + Path(folder, name).relative_to(ROOT).as_posix().removeprefix("gpugrid/")
        for top in FOLDERS
        for folder, _, names in os.walk(ROOT / top)
        for name in names
        if "__pycache__" not in folder
    }
    script = "import gpugrid.workers.agent.service as it, gpugrid.cli.app; print(it.__file__)"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path / "site", capture_output=True
    )
    assert done.stdout.decode().startswith(str(tmp_path / "site")), done.stderr
