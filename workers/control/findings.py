"""The answer to "is this machine idle, and why not", as `gpugrid check --json` prints it."""

from msgspec import Struct


class ConditionFinding(Struct):
    """One line of `gpugrid check`."""

    name: str
    met: bool
    reading: str


class DeviceFindings(Struct):
    """Whether one device is idle."""

    name: str
    idle: bool
    reasons: list[str]
    conditions: list[ConditionFinding]


class Findings(Struct):
    """Whether the machine is idle, which it is if any of its devices is."""

    idle: bool
    reasons: list[str]
    devices: list[DeviceFindings]


def summarize(conditions: dict[str, list[ConditionFinding]]) -> Findings:
    """`conditions` are by the device's title."""
    devices = []
    for name, found in conditions.items():
        unmet = [each.reading for each in found if not each.met]
        devices.append(DeviceFindings(name, not unmet, unmet, found))
    idle = any(device.idle for device in devices)
    reasons = dict.fromkeys(reason for device in devices for reason in device.reasons)
    return Findings(idle, [] if idle else list(reasons), devices)
