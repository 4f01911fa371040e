"""A batch on a device that is not the host: a stand-in whose kernels end when the test says."""

import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

from gpugrid.operations.map import task as task_module
from gpugrid.operations.map.failure import CallFailure
from gpugrid.operations.map.packing import make_routine, pack, to_input
from gpugrid.operations.map.task import MapTask
from gpugrid.operations.map.timings import Timings
from gpugrid.operations.map.worker_cache import WorkerCache
from gpugrid.pipeline import copiers
from gpugrid.pipeline.cpu import CpuDevice, CpuEvent, CpuStream
from gpugrid.pipeline.engine import Engine, EngineOptions
from gpugrid.pipeline.ordering import Cost, Link
from gpugrid.runtime.context import Context
from gpugrid.units import MIB
from tests.pool import wait_for


class Stream(CpuStream):
    """No copy happens until someone waits."""

    def __init__(self, card):
        self.card, self.queue = card, []

    def upload(self, target, host, start=0):
        self.queue.append((target[start : start + host.size], host, self.card.uploaded))

    def download(self, host, array, start=0):
        self.queue.append((host, array[start : start + host.size], self.card.downloaded))

    def wait(self):
        while self.queue:
            target, source, record = self.queue.pop(0)
            target[:] = source
            record.append(source.size)

    def mark(self):
        event = CpuEvent()
        event.wait = lambda: self.card.kernels_may_end.wait(60)
        event.stream = self
        return event

    def follow(self, event):
        event.stream.wait()  # its kernels are NumPy's, which run at once


class Card(CpuDevice):
    is_host = is_all_pinned = False
    ndarray, concatenate = np.ndarray, staticmethod(np.concatenate)

    def __init__(self, memory_bytes=1024 * MIB):
        self.xp, self.memory_bytes = self, memory_bytes
        self.uploaded, self.downloaded, self.arrays = [], [], {}
        self.peak_bytes, self.error = 0, None
        self.kernels_may_end = threading.Event()
        self.kernels_may_end.set()

    def empty(self, shape, dtype):
        array = np.empty(shape, dtype)
        if (held := sum(self.arrays.copy().values()) + array.nbytes) > self.memory_bytes:
            raise MemoryError("out of VRAM")
        self.arrays[key := object()] = array.nbytes
        self.peak_bytes = max(self.peak_bytes, held)
        weakref.finalize(array, self.arrays.pop, key)
        return array

    def stream(self):
        return Stream(self)

    def is_pinned(self, host):
        return self.is_all_pinned

    def fault(self):
        return self.error


def run(engine, function, values, hints=None, cancelled=bool, job="job", **options):
    inputs = [to_input(pack(*each, hints, False), False) for each in enumerate(values)]
    task = MapTask(job, make_routine(function, {}), inputs, **{"order": "given", **options})
    return task(Context(engine, cancelled)).results


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    """So the lanes make their own copies, through the stand-in's streams."""
    monkeypatch.setattr(copiers, "load_library", lambda: None)


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    """On a busy machine a batch would hand inputs back, and here no client sends them again."""
    monkeypatch.setattr(task_module, "_LONGEST_S", 600.0)


@pytest.fixture
def card():
    return Card()


@pytest.fixture
def engine(card):
    with Engine(EngineOptions(threads=4), card) as engine:
        yield engine


def filled(sizes_mib):
    return [np.full(int(size * MIB), number, np.uint8) for number, size in enumerate(sizes_mib)]


@pytest.mark.parametrize(("lanes", "pinned"), [(1, False), (4, False), (4, True)])
def test_large_and_small_arrays_come_back_whole(card, lanes, pinned):
    card.is_all_pinned = pinned
    random = np.random.default_rng(0)
    values = [
        tuple(
            random.integers(0, 99, size, np.int16)
            for size in random.choice([0, 3, 70_001, 5 * MIB], 3)
        )
        for _ in range(12)
    ]
    with Engine(EngineOptions(threads=lanes), card) as engine:
        results = run(engine, lambda parts: [part + 1 for part in parts], values)
    for number, parts in enumerate(values):
        assert all(map(np.array_equal, results[number].arrays, [part + 1 for part in parts]))


def test_small_inputs_and_results_share_one_copy_each_way(engine, card):
    results = run(engine, lambda x: x + 1, filled([0.01] * 100))
    assert [results[number].arrays[0][-1] for number in range(100)] == list(range(1, 101))
    assert (len(card.uploaded), len(card.downloaded)) == (1, 1)


def test_uploads_go_on_and_no_download_is_issued_while_a_kernel_runs(card):
    card.kernels_may_end.clear()
    with Engine(EngineOptions(threads=1), card) as engine, ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, engine, lambda x: x, filled([5] * 6))
        wait_for(lambda: sum(card.uploaded) == 30 * MIB)
        assert not card.downloaded
        card.kernels_may_end.set()
        assert len(running.result(60)) == 6


@pytest.mark.parametrize(
    ("order", "expected"),
    [("ascending", [1, 3, 0, 2]), ("descending", [2, 0, 3, 1]), ("organ-pipe", [1, 0, 2, 3])],
)
def test_calls_are_made_in_the_order_asked_for(engine, order, expected):
    called = []
    run(engine, lambda x: called.append(x[0]), filled([3, 1, 4, 2]), order=order)
    assert called == expected


def test_auto_follows_hints(engine):
    # A long download is hidden by a long kernel that comes after it.
    hints = {0: (0.0, 0), 1: (9.0, 0), 2: (0.0, 1e10)}
    called = []
    run(
        engine,
        lambda x: called.append(x[0]),
        filled([30, 1, 1]),
        lambda x: hints[x[0]],
        order="auto",
    )
    assert called.index(2) < called.index(1)


def test_auto_learns_from_an_earlier_job_of_the_same_function(engine, monkeypatch):
    monkeypatch.setattr(WorkerCache, "link", lambda *_: Link(*[100 * MIB] * 4))
    called = []

    def function(x, slow):
        called.append(x[0])
        threading.Event().wait(0.5 if slow else 0)

    values = list(zip(filled([1, 2, 60]), [False, True, False], strict=True))
    run(engine, function, values, order="auto", job="first")
    assert called == [0, 2, 1]  # organ-pipe, while nothing is known
    run(engine, function, values, order="auto", job="second")
    assert called[3:].index(1) < called[3:].index(2)  # the long kernel hides the long upload


def test_unseen_sizes_are_predicted_by_a_power_law_and_the_compiling_call_is_ignored():
    timings = Timings()
    assert timings.predict(["new"], [8000]) is None
    timings.learn("first", Cost(500, 99.0, 1000))
    for size in 1000, 2000, 4000:
        timings.learn(size, Cost(size, 1e-9 * size**2, 2 * size))
    seen, unseen = timings.predict([2000, "new"], [2000, 8000])
    assert seen == Cost(2000, 4e-3, 4000)
    assert unseen == pytest.approx(Cost(8000, 64e-3, 16000), rel=0.01)


def test_inputs_and_results_in_flight_fit_the_memory():
    card = Card(memory_bytes=120 * MIB)
    with Engine(EngineOptions(threads=4), card) as engine:
        results = run(engine, lambda x: card.empty(x.shape, x.dtype), filled([6] * 40))
    assert not any(isinstance(result, CallFailure) for result in results.values())
    assert sum(card.uploaded) == 240 * MIB  # so none was tried twice
    assert 12 * MIB < card.peak_bytes <= 60 * MIB
    assert not card.arrays


def test_a_call_that_needs_the_whole_device_gets_it_and_one_that_needs_more_fails():
    card = Card(memory_bytes=120 * MIB)
    with Engine(EngineOptions(threads=4), card) as engine:
        values = list(zip(filled([6] * 4), [113, 1, 115, 1], strict=True))
        results = run(engine, lambda x, mib: card.empty(mib * MIB, np.uint8).size // MIB, values)
    assert [results[number].others[0] for number in (0, 1, 3)] == [113, 1, 1]
    assert results[2].is_out_of_memory


def test_a_batch_stops_when_its_results_are_too_large_or_its_time_is_up(engine, monkeypatch):
    assert list(run(engine, np.ones, [1000] * 9, most_result_bytes=20_000)) == [0, 1, 2]
    monkeypatch.setattr(task_module, "_LONGEST_S", 0.0)
    assert list(run(engine, abs, range(9), job="another")) == [0]


def test_after_a_failure_only_earlier_inputs_still_run(engine):
    results = run(engine, lambda x: 1 // int(x[0] != 2), filled([2, 3, 1, 4, 5]), order="ascending")
    assert sorted(results) == [0, 1, 2]


def test_a_cancelled_batch_makes_no_further_call(engine):
    called = []
    with pytest.raises(CancelledError):
        run(
            engine,
            lambda x: called.append(x[0]),
            filled([5] * 6),
            cancelled=lambda: len(called) > 1,
        )
    assert called == [0, 1]
    assert len(run(engine, len, filled([1]), job="next")) == 1


def test_a_broken_context_is_blamed_on_no_input(engine, card):
    def function(x):
        card.error = "an illegal access"
        raise RuntimeError("a later call meets it")

    with pytest.raises(RuntimeError, match="an illegal access"):
        run(engine, function, [0, 1])
