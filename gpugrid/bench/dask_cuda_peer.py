"""dask-cuda on loopback, as a peer."""

import contextlib
import importlib.util
import logging
from collections.abc import Iterator

from distributed import Client


def has_dask_cuda() -> bool:
    return importlib.util.find_spec("dask_cuda") is not None


@contextlib.contextmanager
def dask_cuda_client(threads: int) -> Iterator[Client]:
    from dask_cuda import LocalCUDACluster

    cluster = LocalCUDACluster(
        n_workers=1,
        threads_per_worker=threads,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client
