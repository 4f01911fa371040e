"""An ordinary Dask worker, set up for a borrowed machine."""

import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Collection
from typing import Any

import dask
from distributed import Security, Worker
from distributed.comm.addressing import get_address_host
from distributed.utils import get_ip

from gpugrid.pipeline.engine import EngineOptions
from gpugrid.protocol.messages import KEY, ticket
from gpugrid.runtime.worker import Runtime

# Two, so that one task's reading overlaps the other's last copies.
TASK_THREADS = 2

_DASK_CONFIG = {
    # Dask's own NVML polling fails on a driver mismatch.
    "distributed.diagnostics.nvml": False,
    # The sampling profiler takes the GIL from the pipeline's threads a hundred times a second.
    "distributed.worker.profile.enabled": False,
}


class _Worker(Worker):
    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Open no HTTP port: it would show the logs to anyone, even with TLS on."""


async def start_worker(
    address: str,
    *,
    name: str,
    lease: str,
    options: EngineOptions,
    security: Security | None = None,
    ports: Collection[int] | None = None,
    runtime: Runtime | None = None,
) -> Worker:
    """A running worker, registered under `lease` with the scheduler at `address`."""
    host = None
    if not (embedded := address.startswith("inproc://")):
        ip = get_ip(get_address_host(address))
        host = f"[{ip}]" if ":" in ip else ip
    # Dask puts this folder on sys.path, and by default shares its parent with every other user.
    scratch = tempfile.mkdtemp(prefix="gpugrid-")
    # Scripts written for GPU clusters ask for this resource.
    resources = {"GPU": 1} if options.backend == "cuda" else {}
    with dask.config.set(_DASK_CONFIG):
        worker = _Worker(
            address,
            name=name,
            nthreads=TASK_THREADS,
            resources=resources | (dask.config.get("distributed.worker.resources") or {}),
            host=host,
            port=list(ports) if ports else None,
            security=security,
            local_directory=scratch,
            needs_workdir=False,
            memory_limit=0,  # which also turns off spilling to the lender's disk
            startup_information={KEY: lambda _: ticket(lease)},
        )
    if embedded:  # no one would sweep up after a caller that is killed
        sys.path.remove(worker.local_directory)
        shutil.rmtree(scratch)
        worker.batched_stream.interval = 0
    # In-process messages hold the caller's arrays, which this log would keep alive.
    worker.batched_stream.recent_message_log = deque(maxlen=0)
    worker.extensions[KEY] = runtime or Runtime(options)
    await worker
    return worker
