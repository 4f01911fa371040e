"""What a task needs, what a device offers, and why the two do not match."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from gpugrid.errors import InputError, suggestion
from gpugrid.expressions import Facts, check_rank, check_require, unmet
from gpugrid.protocol.messages import Scores
from gpugrid.scheduler_plugins.admission.leases import MAX_NAME_CHARACTERS, Device

_NAME_KEYS = ("backend", "kind", "job", "user")
_TEXT_KEYS = ("require", "rank", *_NAME_KEYS)
# The parts of the calibration whose geometric mean ranks each kind of task.
_PARTS = {
    "fft": ("fft_gbps",),
    "search": ("upload_gbps",),
    "map": ("duplex_gbps", "single_gflops"),
    "bandwidth": ("memory_gbps",),
    "single": ("single_gflops",),
    "double": ("double_gflops",),
}
_GENERAL = ("fft_gbps", "memory_gbps", "single_gflops")


class Needs(NamedTuple):
    job: str = ""
    user: str | None = None
    kind: str | None = None
    backend: str | None = None
    require: str | None = None
    rank: str | None = None
    pin: Hashable = None  # Dask's own workers= and resources=
    alone: bool = False
    tries: int | None = None  # crashes after which to give up, if fewer than the scheduler allows


class Request(NamedTuple):
    needs: Needs = Needs()
    work: float = 0.0  # bytes
    avoid: frozenset[str] = frozenset()


def read_annotation(annotation: object, client: str, member: str | None) -> Request:
    """`member` is the name in the client's certificate."""
    if not isinstance(annotation, Mapping):
        raise InputError('the gpugrid annotation is a dict, such as {"require": "vram >= 8GiB"}')
    given: dict[str, Any] = {key: value for key, value in annotation.items() if value is not None}
    work, avoid = given.pop("work", 0), given.pop("avoid", ())
    if type(tries := given.pop("tries", None)) not in (int, type(None)) or (tries or 0) < 0:
        raise InputError("the gpugrid annotation's tries is not a count; write a whole number")
    for key, value in given.items():
        if key not in _TEXT_KEYS:
            hint = suggestion(str(key), _TEXT_KEYS)
            raise InputError(f"the gpugrid annotation has no key {key!r}; {hint}")
        if not isinstance(value, str):
            raise InputError(f"the gpugrid annotation's {key} is not text; put it in quotes")
        if key in _NAME_KEYS and len(value) > MAX_NAME_CHARACTERS:
            raise InputError(f"the gpugrid annotation's {key} is too long; shorten it")
    if not isinstance(work, int | float) or not 0 <= work < math.inf:
        raise InputError("the gpugrid annotation's work is not a number of bytes")
    if not isinstance(avoid, list | tuple):
        raise InputError("the gpugrid annotation's avoid is not a list of worker names")
    given["user"] = member or given.get("user")
    needs = Needs(**{"job": client, **given}, tries=tries)
    if needs.backend not in (None, "cuda", "cpu"):
        raise InputError(f"backend {needs.backend!r} is not known; choose from cuda, cpu")
    if needs.require:
        check_require(needs.require)
    if needs.rank:
        check_rank(needs.rank)
    return Request(needs, work, frozenset(map(str, avoid)))


def score(scores: Scores | None, kind: str | None = None) -> float:
    """How fast a device is at this kind of task, against other devices."""
    if scores is None:
        return 1.0
    parts = [max(getattr(scores, part), 1e-3) for part in _PARTS.get(kind or "", _GENERAL)]
    return float(math.prod(parts) ** (1 / len(parts)))


def facts(device: Device) -> Facts:
    report, scores = device.report, device.report.scores
    return {
        "name": device.machine,
        "model": report.model,
        "backend": report.backend,
        "labels": device.labels,
        "driver": report.driver,
        "vram": report.vram_bytes,
        "idle": report.idle_for_s,
        "compute_capability": report.compute_capability,
        "score": scores and score(scores),
        "upload": scores and scores.upload_gbps,
        "download": scores and scores.download_gbps,
        "bandwidth": scores and scores.memory_gbps,
        "fft": scores and scores.fft_gbps,
        "single": scores and scores.single_gflops,
        "double": scores and scores.double_gflops,
    }


def objections(needs: Needs, device: Device) -> list[str]:
    """What rules `device` out, even when it is idle."""
    found = []
    if device.users and needs.user not in device.users:
        found.append(f"its owner takes jobs only from {', '.join(device.users)}")
    if needs.backend and needs.backend != device.report.backend:
        found.append("it lends a GPU, not a CPU" if needs.backend == "cpu" else "it lends no GPU")
    if needs.require:
        found += unmet(check_require(needs.require), facts(device))
    return found


def preference(needs: Needs, device: Device) -> float:
    if not needs.rank:
        return 0.0
    value = check_rank(needs.rank).evaluate(facts(device))
    return -math.inf if value is None else float(value)
