"""What is known of each device: the owner's quiet desktop, and the device's scores."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gpugrid.errors import InputError
from gpugrid.protocol.messages import Scores, from_wire
from gpugrid.workers.agent import state as stored
from gpugrid.workers.idle.readings import Baseline, Gpu
from gpugrid.workers.process.process_tree import Job


@dataclass(frozen=True)
class Calibration:
    baseline: Baseline | None = None
    measured_on: str | None = None  # see `hardware`
    scores: Scores | None = None
    wrong: str | None = None  # the check that it failed

    def after(self, job: Job, gpu: Gpu | None) -> "Calibration | None":
        """With the findings of a calibration job; None if it was cut short."""
        if "wrong" in job.said:
            return replace(self, measured_on=hardware(gpu), scores=None, wrong=job.text("wrong"))
        try:
            scores = from_wire(Scores, job.said.get("scores"))
        except InputError:
            return None
        return replace(self, measured_on=hardware(gpu), scores=scores, wrong=None)


def hardware(gpu: Gpu | None) -> str:
    """Scores hold for as long as this stays the same."""
    return f"{gpu.model}, driver {gpu.driver}" if gpu else f"{os.cpu_count()} cores"


def load(state: Path, device: str) -> Calibration:
    try:
        return from_wire(Calibration, stored.read(_file(state, device)))
    except (OSError, ValueError):
        return Calibration()


def save(state: Path, device: str, calibration: Calibration) -> None:
    stored.write(_file(state, device), **asdict(calibration))


def _file(state: Path, device: str) -> Path:
    return state / f"calibration-{device}.json"
