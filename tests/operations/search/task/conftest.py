import numpy as np
import pytest

from gpugrid.data.buffers import Memory
from gpugrid.operations.search.arrays import offsets_of
from gpugrid.operations.search.task import ByteRange, SearchTask
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.runtime.context import Context


@pytest.fixture(scope="session")
def find(device):
    """Every hit in some bytes, from as many tasks as it takes, as a list."""
    with Engine(EngineOptions("cuda" if device == "gpu" else "cpu", threads=3)) as engine:

        def run(data, needles, align=1, within=None, most_hits=2**20, chunk_bytes=2**20):
            source, hits, start = Memory(np.frombuffer(data, np.uint8)), [], 0

            def task(start, most):
                spans = (ByteRange(start, len(data), len(data)),)
                call = SearchTask(needles.query, source, spans, align, within, most, chunk_bytes)
                return call(Context(engine))

            while start < len(data):
                found = task(start, most_hits)
                assert found.stop > start
                assert found.count <= 2 * most_hits
                hits, start = hits + found.hits, found.stop
            offsets = offsets_of(hits, needles).tolist()
            counted = task(0, 0)
            assert (counted.count, counted.hits) == (len(offsets), [])
            return offsets

        yield run
