"""What placement knows of each desk's habits, and what follows from them at present."""

import time

from gpugrid.expressions import Facts
from gpugrid.scheduler_plugins.admission.leases import KnownDevice
from gpugrid.scheduler_plugins.history.idle_model import IdleModel, Outlook

_LONGEST_USE_S = 60.0  # of one outlook


def local_clock(wall: float) -> float:
    """Seconds since 1970 by the head's own time zone, in which owners keep their habits."""
    return wall + time.localtime(wall).tm_gmtoff


class Desks:
    """The models of the devices that have a history, by the name of their worker."""

    def __init__(self) -> None:
        self.clock = 0.0  # see `local_clock`
        self._models: dict[str, IdleModel] = {}
        self._outlooks: dict[str, tuple[Outlook, str | None, float]] = {}  # its lease and expiry

    def __bool__(self) -> bool:
        """Whether any desk has a history."""
        return bool(self._models)

    def learn(self, name: str, model: IdleModel | None) -> None:
        self._outlooks.pop(name, None)
        if model:
            self._models[name] = model
        else:
            self._models.pop(name, None)

    def outlook(self, device: KnownDevice) -> Outlook | None:
        """None for a device that is not lent, or has no history."""
        report = device.report
        if not (report.lease and (model := self._models.get(device.name))):
            return None
        outlook, lease, expires_at = self._outlooks.get(device.name, (None, None, 0.0))
        if lease != report.lease or not 0 <= expires_at - self.clock <= _LONGEST_USE_S:
            outlook = model.outlook(self.clock, report.idle_for_s, report.closes_in_s)
            expires_at = self.clock + min(report.idle_for_s / 10, _LONGEST_USE_S)
            self._outlooks[device.name] = outlook, report.lease, expires_at
        return outlook

    def facts(self, device: KnownDevice, length_s: float) -> Facts:
        """The estimates for `--require` and `--rank`, given a task's length on this device."""
        if not (outlook := self.outlook(device)):
            return {}
        return {"idle_left": outlook.median_s, "finish_chance": outlook.chance(length_s)}
