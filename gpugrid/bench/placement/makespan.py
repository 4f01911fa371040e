"""`gpugrid bench makespan`: workers of speed 1:2:4, against the best possible and stock Dask.

Real schedulers, agents and workers. A task sleeps 1.6, 0.8 or 0.4 s by its worker's speed.
"""

import contextlib
import functools
import heapq
import random
import statistics
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import dask
from distributed import Client, get_worker

from gpugrid.bench.local_pool import scratch_pool, wait_for
from gpugrid.bench.placement import stock

SPEEDS: dict[str, float] = {"slow": 1, "mid": 2, "fast": 4}
COUNTS = (3, 9, 17, 70)
SLOWEST_S = 1.6
_PIPELINE = threading.Lock()  # in each worker
# name: the scores that the agents advertise, whether the fastest joins late, threads at work.
# Our own tasks take turns on a worker's one pipeline; a plain script's use both of its threads.
CASES = {
    "true scores": (SPEEDS, False, 1),
    "late joiner": (SPEEDS, True, 1),
    "slowest claims 8": (SPEEDS | {"slow": 8}, False, 1),
    "fastest claims 0.5": (SPEEDS | {"fast": 0.5}, False, 1),
    "middle claims 0.5": (SPEEDS | {"mid": 0.5}, False, 1),
    "plain script": (SPEEDS, False, 2),
}
Step = Callable[[], None]


def best_possible(count: int, lanes: int, joins_at: float = 0.0) -> float:
    """Equal tasks are best placed one by one, each where it finishes first."""
    steps = {name: SLOWEST_S / speed for name, speed in SPEEDS.items()}
    ends = [(joins_at * (name == "fast") + step, step) for name, step in steps.items()] * lanes
    heapq.heapify(ends)
    for _ in range(count):
        end, step = ends[0]
        heapq.heapreplace(ends, (end + step, step))
    return end


def work(_: int, lanes: int) -> None:
    worker = get_worker()
    key, seconds = worker.get_current_task(), SLOWEST_S / SPEEDS[str(worker.name)]
    with _PIPELINE if lanes == 1 else contextlib.nullcontext():
        end = time.monotonic() + seconds
        # As the real pipeline does between chunks, notice when the task is cancelled.
        while (left := end - time.monotonic()) > 0:
            if (state := worker.state.tasks.get(key)) is None or state.state == "cancelled":
                return
            time.sleep(min(left, 0.02))


def ratio(client: Client, count: int, lanes: int, join: Step | None = None) -> float:
    """One job, with nothing learnt from earlier ones."""
    name = uuid.uuid4().hex
    annotation = {"job": name, "kind": name, "work": 1, "traits": {"movable": True}}
    start = time.time()
    with dask.annotate(gpugrid=annotation if lanes == 1 else {}):
        futures = client.map(work, range(count), lanes=lanes, key=f"work{count}x{name[:4]}")
    if join:
        join()
    client.gather(futures)
    seconds, joins_at = time.time() - start, 0.0
    if join:
        wait_for(lambda: len(client.nthreads()) == len(SPEEDS))
        events = client.get_events("all")
        joins_at = max(at for at, e in events if e.get("action") == "add-worker") - start
    return seconds / best_possible(count, lanes, joins_at)


def ratios(client: Client, lanes: int, leave: Step, join: Step | None) -> Iterator[float]:
    ratio(client, 6, lanes)  # a new worker is still importing what it will need
    for count in COUNTS:
        runs = []
        for _ in range(3 if count < 20 else 1):
            if join:
                leave()
            runs.append(ratio(client, count, lanes, join))
        yield statistics.median(runs)


def ours(scores: dict[str, float], late: bool, lanes: int) -> list[float]:
    with scratch_pool() as pool:
        for name in random.Random(0).sample(list(scores), len(scores)):
            pool.add_agent(name, score=scores[name])
        fast = pool.agents["fast"]
        return list(ratios(pool.client(), lanes, fast.pause, fast.resume if late else None))


@functools.cache
def theirs(late: bool, lanes: int) -> list[float]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        scheduler, address = stock.start_scheduler(folder)
        stack.enter_context(scheduler)
        workers = {}

        def start(name: str = "fast") -> None:
            workers[name] = stack.enter_context(stock.start_worker(folder, address, name))

        for name in SPEEDS:
            start(name)
        client = stack.enter_context(Client(address))
        client.wait_for_workers(len(SPEEDS))
        return list(ratios(client, lanes, lambda: workers["fast"].stop(), start if late else None))


def run() -> Iterator[str]:
    yield "makespan / best possible: gpugrid (stock Dask)"
    yield f"{'tasks':<20}" + "".join(f"{count:>14}" for count in COUNTS)
    for case, (scores, late, lanes) in CASES.items():
        pairs = zip(ours(scores, late, lanes), theirs(late, lanes), strict=True)
        yield f"{case:<20}" + "".join(f"{a:>7.2f} ({b:.2f})" for a, b in pairs)
