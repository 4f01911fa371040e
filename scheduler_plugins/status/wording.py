"""A device's entry in the status, in words, for the terminal and the pool page."""

from collections import Counter
from typing import get_args

from gpugrid.errors import printable
from gpugrid.protocol.answers import DeviceStatus, JobLabel, PoolStatus
from gpugrid.protocol.messages import State

COLUMNS = ("name", "device", "state", "score", "job", "rate", "reason")
COLOURS = {"idle": "#8ecae6", "working": "#2a9d5c", "busy": "#e9963a"}


def cells(device: DeviceStatus) -> dict[str, str]:
    job, rate = device.job, ""
    if device.bytes_per_s >= 1e3:
        rate = f"{device.bytes_per_s / 1e6:,.1f} MB/s"
    elif device.tasks_per_s >= 0.05:
        rate = f"{device.tasks_per_s:,.1f} tasks/s"
    texts = (
        device.worker,
        device.model,
        device.state,
        f"{device.score:,.1f}" if device.score else "",
        job_name(job) if job else "",
        rate,
        "; ".join(device.reasons),
    )
    return dict(zip(COLUMNS, map(printable, texts), strict=True))


def job_name(job: JobLabel) -> str:
    return (job.kind or "script") + (f" of {job.user}" if job.user else "")


def headline(status: PoolStatus) -> str:
    if not status.devices:
        devices = "No machine has joined (run `gpugrid agent` on one)"
    else:
        counts = Counter(device.state for device in status.devices)
        devices = ", ".join(
            f"{counts[state]} {state}" for state in get_args(State) if counts[state]
        )
    return f"{devices}; tasks: {status.running:,} running, {status.waiting:,} waiting"
