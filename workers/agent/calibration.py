"""What is known of each device: the owner's quiet desktop, and the device's scores."""

import os
from pathlib import Path

import msgspec

from gpugrid.protocol.messages import Scores
from gpugrid.workers.agent.state import read_record, write_record
from gpugrid.workers.idle.readings import Baseline, Gpu
from gpugrid.workers.worker.messages import ExitReason


class Calibration(msgspec.Struct, frozen=True):
    """A device's stored baseline and scores."""

    baseline: Baseline | None = None
    measured_on: str | None = None  # see `hardware`
    scores: Scores | None = None
    wrong: str | None = None  # the check that it failed

    def after(self, outcome: ExitReason | None, gpu: Gpu | None) -> "Calibration | None":
        """This, updated by a calibration's outcome; None if it was cut short."""
        if not outcome or outcome.kind not in ("measured", "wrong"):
            return None
        return Calibration(self.baseline, hardware(gpu), outcome.scores, outcome.detail or None)


def hardware(gpu: Gpu | None) -> str:
    """What the scores depend on. A device is measured again when this changes."""
    return f"{gpu.model}, driver {gpu.driver}" if gpu else f"{os.cpu_count()} cores"


def load(state: Path, device: str) -> Calibration:
    try:
        return read_record(_file(state, device), Calibration)
    except (OSError, ValueError, msgspec.DecodeError):
        return Calibration()


def save(state: Path, device: str, calibration: Calibration) -> None:
    write_record(_file(state, device), calibration)


def _file(state: Path, device: str) -> Path:
    return state / f"calibration-{device}.json"
