"""The first step of a GPT-2 run that resumes after an eviction, against the same in a terminal."""

import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.saves import wait_for_save
from benchmarks.start.desk import desks
from gpugrid.bench.report import Figure
from gpugrid.errors import JobError
from gpugrid.units import format_size

_SCRIPT = Path(__file__).with_name("gpt2.py")
_PATIENCE_S = 600


def _last_step(output: str) -> tuple[float, float]:
    """Its loss, and when it ended."""
    _, loss, at = [line for line in output.splitlines() if line.startswith("step ")][-1].split()
    return float(loss), float(at)


def run(device: str, python: str, model: str, rounds: int) -> Iterator[Figure | str]:
    """`python` has PyTorch and Transformers. The first run downloads the model for all."""
    with desks(device, "desk") as (pool, grid, [desk]):
        (terminal := pool.folder / "terminal").mkdir()
        for folder in terminal, Path.cwd():
            shutil.copy(_SCRIPT, folder)
        command = [python, _SCRIPT.name, model]
        env = {"HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))}

        def in_terminal() -> tuple[float, float]:
            began, variables = time.time(), os.environ | env
            output = subprocess.check_output(
                [*command, "0"], cwd=terminal, env=variables, text=True
            )
            loss, at = _last_step(output)
            return loss, at - began

        in_terminal()
        env["HF_HUB_OFFLINE"] = "1"
        ours, theirs = [], []
        for _ in range(rounds):
            wanted, seconds = in_terminal()
            theirs.append(seconds)
            job: Any = grid.run([*command, _PATIENCE_S], checkpoint="model.pt", env=env)
            wait_for_save(job, _PATIENCE_S, every_s=0.5)
            desk.take_back()
            idle_at = desk.await_idle()
            job.wait()
            loss, at = _last_step(job.logs())
            if job.state != "done" or abs(loss - wanted) > 1e-4:
                raise JobError(f"the resumed run's loss is {loss}, and a terminal's is {wanted}")
            ours.append(at - idle_at)
            job.remove()
        size = format_size((terminal / "model.pt").stat().st_size)
    case, limit_s = f"idle desk to the first step from {size}", statistics.median(theirs) + 1
    yield Figure(case, statistics.median(ours), "s", "a terminal, and 1 s", limit_s, at_most=1)
