"""What agents, workers, clients and the scheduler tell each other. All of it is plain data."""

from dataclasses import dataclass
from typing import Literal

PROTOCOL = 1

# The key of our task annotation, and of the entry in a worker's startup information:
# {"version": PROTOCOL, "lease": token}.
KEY = "gpugrid"

HEARTBEAT_INTERVAL_S = 1.0
LEASE_S = 5.0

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
    version: int = PROTOCOL
