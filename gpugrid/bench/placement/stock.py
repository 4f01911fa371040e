"""The peer: Dask's own scheduler and workers, without our plugin."""

from pathlib import Path

from gpugrid.bench.local_pool import Daemon

_LOOPBACK = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"


def start_scheduler(folder: Path) -> tuple[Daemon, str]:
    """The process and its address."""
    process = Daemon(folder / "stock.log", "scheduler", "--port", 0, *_LOOPBACK, module="dask")
    return process, process.wait_for_log(r"Scheduler at:\s+(\S+)\n")[1]


def start_worker(folder: Path, address: str, name: str) -> Daemon:
    options = "--name", name, "--nthreads", 2, "--no-nanny", *_LOOPBACK
    return Daemon(folder / f"stock-{name}.log", "worker", address, *options, module="dask")
