"""What agents, workers, clients and the scheduler tell each other. All of it is plain data."""

import contextlib
import functools
import math
from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin

from gpugrid.errors import InputError

T = TypeVar("T")

PROTOCOL = 1

# The key of our task annotation, and of the `ticket` in a worker's startup information.
KEY = "gpugrid"

HEARTBEAT_INTERVAL_S = 1.0
LONGEST_INTERVAL_S = 5.0
LEASE_S = 5.0  # at the least: see `lease_s`

# The detail of a crash that may as well have been someone's `kill -9`.
KILLED = "signal 9 (SIGKILL)"

Backend = Literal["cuda", "cpu"]
State = Literal["idle", "working", "busy", "offline"]


@dataclass(frozen=True)
class Scores:
    """One device's calibration. Rates in GB/s count input bytes."""

    upload_gbps: float
    download_gbps: float
    duplex_gbps: float  # each way, with both running
    memory_gbps: float
    fft_gbps: float  # host to host, through the pipeline
    single_gflops: float
    double_gflops: float


@dataclass(frozen=True)
class DeviceReport:
    id: str  # the GPU's UUID, or "cpu"
    backend: Backend
    model: str
    lease: str | None  # a fresh secret for each worker process; None while not lent
    reasons: tuple[str, ...] = ()  # why it is not lent
    index: int = 0
    vram_bytes: int = 0  # what a job may use
    compute_capability: float | None = None
    driver: str | None = None
    scores: Scores | None = None
    idle_for_s: float = 0.0
    pid: int | None = None


@dataclass(frozen=True)
class WorkerExit:
    lease: str
    cause: Literal["evicted", "crashed", "retired"]
    detail: str  # "paused", "signal 11 (SIGSEGV)"
    latency_s: float | None = None  # from the owner's signal to the last process gone


@dataclass(frozen=True)
class Heartbeat:
    """Sent each interval and at once on any change, as the `gpugrid_heartbeat` call."""

    name: str
    instance: str  # random for each run of the agent
    devices: tuple[DeviceReport, ...]
    exits: tuple[WorkerExit, ...] = ()  # repeated until a heartbeat that holds them is answered
    labels: tuple[str, ...] = ()
    users: tuple[str, ...] = ()  # whose jobs it takes; empty for anyone's
    version: int = PROTOCOL


@dataclass(frozen=True)
class HeartbeatReply:
    scheduler_id: str  # changes when the scheduler restarts
    error: str | None = None  # why the agent is refused
    # Leases whose worker the scheduler has lost or removed. The agent ends that process, which
    # may be frozen, and starts another under a new lease.
    dropped: tuple[str, ...] = ()
    interval_s: float = HEARTBEAT_INTERVAL_S  # until the next heartbeat; longer in a big pool
    version: int = PROTOCOL


def lease_s(interval_s: float) -> float:
    """How long a lease lasts when its agent is asked for a heartbeat every `interval_s`."""
    return max(LEASE_S, 2 * interval_s)


def ticket(lease: str) -> dict[str, Any]:
    """What a worker shows when it registers."""
    return {"version": PROTOCOL, "lease": lease, "packages": packages()}


@functools.cache
def packages() -> dict[str, str]:
    """The releases that our tasks depend on, beyond those that Dask reports itself."""
    from importlib import metadata  # late: the agent loads this module, and stays small

    found = {}
    for name in (KEY, "scipy", "cupy-cuda12x", "cupy-cuda13x"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def from_wire(kind: type[T], value: object) -> T:
    """The inverse of `dataclasses.asdict`. Fields that a newer peer added are ignored."""
    parsed: T = _parser(kind)(value, kind.__name__)
    return parsed


def _new_parser(kind: Any) -> Any:
    options = get_args(kind)
    if is_dataclass(kind):
        parts = [(f.name, _parser(f.type), f.default is MISSING) for f in fields(kind)]
        return functools.partial(_record, kind, parts)
    if get_origin(kind) is tuple:
        return functools.partial(_sequence, _parser(options[0]))
    if type(None) in options:
        parse = _parser(options[0])
        return lambda value, name: None if value is None else parse(value, name)
    return functools.partial(_scalar, kind, options)


_parser: Any = functools.cache(_new_parser)


def _record(kind: Any, parts: list[tuple[str, Any, bool]], value: object, name: str) -> object:
    if not isinstance(value, dict):
        raise _malformed(name)
    return kind(
        **{key: parse(value.get(key), key) for key, parse, must in parts if must or key in value}
    )


def _sequence(parse: Any, value: object, name: str) -> tuple[object, ...]:
    if not isinstance(value, list | tuple):
        raise _malformed(name)
    return tuple(parse(item, name) for item in value)


def _scalar(kind: Any, choices: tuple[object, ...], value: object, name: str) -> object:
    if kind is float:
        valid = isinstance(value, int | float) and math.isfinite(value)
    else:
        valid = value in choices if choices else isinstance(value, kind)
    if not valid:
        raise _malformed(name)
    return value


def _malformed(name: str) -> InputError:
    return InputError(f"a message has a bad {name!r}; install the same gpugrid on both machines")
