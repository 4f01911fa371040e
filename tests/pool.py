"""The benchmarks' local pool, under short names.

with Pool(tmp_path, agents=["a", "b"]) as pool:      # returns once both are idle
    pool.address, pool.client(), pool.status(), pool.call("gpugrid_why")
    pool.agents["a"].pause() / .resume() / .evict() / .worker_pid() / .kill()
    pool.add_agent("c", score=4, lend={"labels": ["lab2"]})
"""

from gpugrid.bench.local_pool import DEADLINE_S, wait_for
from gpugrid.bench.local_pool import Daemon as Process
from gpugrid.bench.local_pool import LocalAgent as Agent
from gpugrid.bench.local_pool import LocalPool as Pool

__all__ = ["DEADLINE_S", "Agent", "Pool", "Process", "wait_for"]
