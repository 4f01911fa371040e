"""The peer: Dask's own scheduler, without our plugin."""

from tests.pool import Process


def start_scheduler(folder):
    """The process and its address."""
    options = "--host", "127.0.0.1", "--port", 0, "--no-dashboard"
    http = "--dashboard-address", "127.0.0.1:0"
    process = Process(folder / "stock.log", "scheduler", *options, *http, module="dask")
    return process, process.wait_for_log(r"Scheduler at:\s+(\S+)\n")[1]


def start_worker(folder, address, name):
    options = "--name", name, "--nthreads", 2, "--no-nanny", "--no-dashboard"
    hosts = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"
    return Process(folder / f"stock-{name}.log", "worker", address, *options, *hosts, module="dask")
