"""Tasks and workers as placement sees them, free of Dask."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpugrid.scheduler_plugins.admission.leases import Device
from gpugrid.scheduler_plugins.placement.matching import Needs, score


@dataclass(eq=False, slots=True)
class Task:
    key: Any
    needs: Needs
    sort: Hashable  # tasks of one sort take the same time, per byte of work if they state that
    priority: tuple[float, ...]  # least first; [0] is the user's own, negated
    # Stating its work makes a task one of ours: it runs on the worker's one pipeline,
    # its duration measures the worker, and it is safe to start again.
    work: float = 0.0
    avoid: frozenset[str] = frozenset()  # workers, by name, to use only if no other matches
    # Bytes of its inputs that each worker, by address, holds already; and of all of them.
    nearby: Mapping[str, float] | None = None
    input_bytes: float = 0.0
    worker: "Worker | None" = None
    seceded_on: "Worker | None" = None  # where it runs without taking a thread
    waiting: bool = False
    ready_at: float = 0.0
    started_at: float = 0.0
    moves: int = 0
    crashes: int = 0
    kills: int = 0  # of its workers, by no one known
    silences: int = 0  # workers that stopped answering while they held it
    spent: tuple[str, float] | None = None  # where its result was made, and in how many seconds


@dataclass(eq=False, slots=True)
class Worker:
    address: str
    lease: str
    device: Device
    threads: int
    packages: Mapping[str, str | None] = field(default_factory=dict)
    held: list[Task] = field(default_factory=list)  # in the order sent
    progress_at: float = 0.0  # its last finish, or when it last got work while empty
    busy_until: float = 0.0  # a task that was taken back may still run there
    # The keys of tasks that it was told to drop, and when. Dask cannot stop one that has started.
    abandoned: dict[Any, float] = field(default_factory=dict)
    heard_at: float = 0.0
    send_s: float = 0.0  # what handing over one result has cost it lately
    # Since the pool's last tick.
    finished: int = 0
    finished_bytes: float = 0.0
    sending_s: float = 0.0
    # For the status table.
    tasks_per_s: float = 0.0
    bytes_per_s: float = 0.0
    last: Needs | None = None
    last_at: float = -math.inf
    _scores: dict[str | None, float] = field(default_factory=dict)

    def score(self, kind: str | None) -> float:
        if kind not in self._scores:
            self._scores[kind] = score(self.device.report.scores, kind)
        return self._scores[kind]
