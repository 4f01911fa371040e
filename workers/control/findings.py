"""The answer to "is this machine idle, and why not", as `gpugrid check --json` prints it."""

from gpugrid.errors import printable
from gpugrid.workers.idle.conditions import Condition
from gpugrid.workers.idle.readings import Gpu
from gpugrid.workers.process.channel import Message


def findings(seen: list[tuple[Gpu | None, list[Condition]]]) -> Message:
    """The machine is idle if any of its devices is."""
    devices = [_device(gpu, conditions) for gpu, conditions in seen]
    idle = any(device["idle"] for device in devices)
    reasons = dict.fromkeys(reason for device in devices for reason in device["reasons"])
    return {"idle": idle, "reasons": [] if idle else list(reasons), "devices": devices}


def title(gpu: Gpu | None) -> str:
    return f"GPU {gpu.index} ({gpu.model})" if gpu else "CPU"


def _device(gpu: Gpu | None, conditions: list[Condition]) -> Message:
    reasons = [printable(each.describe()) for each in conditions if not each.met]
    return {
        "name": title(gpu),
        "idle": not reasons,
        "reasons": reasons,
        "conditions": [
            {"name": each.name, "met": each.met, "reading": printable(each.describe())}
            for each in conditions
        ],
    }
