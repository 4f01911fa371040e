"""Jobs on a pool whose workers keep vanishing, against the same jobs undisturbed.

    python -m benchmarks.placement.chaos [SEED [BLOWS]]

A real scheduler, agents and workers. Each blow lands on a worker that is at work.
"""

import contextlib
import hashlib
import itertools
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array as da
import numpy as np
import psutil

from gpugrid import Grid
from gpugrid.bench.placement.relay import Link
from tests.pool import Agent, Pool, wait_for

# Out of 20. The last two cost a lease or more each before the scheduler may act.
BLOWS = {
    "evict": 8,
    "kill worker": 4,
    "cut": 3,
    "cut client": 2,
    "kill agent": 1,
    "stall": 1,
    "freeze worker": 1,
}


class Jobs:
    """Each method runs one job and returns its output."""

    NAMES = ("fft_file", "fft_array", "fft_mean", "fft_stream", "search", "map", "graph")

    def __init__(self, folder, grid, client, samples):
        self.grid, self.client = grid, client
        noise = np.random.default_rng(0).standard_normal(2 * samples, np.float32)
        self.samples = noise.view(np.complex64)
        self.input, self.output = folder / "input.npy", folder / "output.npy"
        np.save(self.input, self.samples)
        self.scattered = client.scatter((100 * noise[: 256 * 256]).astype(int).reshape(256, 256))

    def fft_file(self):
        """The workers read and write the files themselves."""
        options = {"hop": 256, "window": "hann", "chunk": "256KiB"}
        return self.grid.fft(self.input, 1024, out=self.output, force=True, **options)

    def fft_array(self):
        return self.grid.fft(self.samples, 32, chunk="256KiB")

    def fft_mean(self):
        return self.grid.fft(self.input, 1024, hop=64, output="mean", chunk="256KiB")

    def fft_stream(self):
        blocks = self.grid.fft_stream(np.array_split(self.samples, 37), 256, hop=128)
        return np.concatenate(list(blocks))

    def search(self):
        return self.grid.search(self.input, hex="3f ?? 00", chunk="256KiB")

    def map(self):
        def slowly(x):
            time.sleep(0.05)
            return x.real.cumsum()

        return np.concatenate(list(self.grid.map(slowly, np.array_split(self.samples, 24))))

    def graph(self):
        """A plain script: a graph with exchanges between workers, over scattered data.

        In integers: BLAS rounds a block that came over the network unlike a local view.
        """

        def slowly(block):
            time.sleep(0.02)
            return block

        x = da.from_delayed(self.scattered, (256, 256), int).rechunk(64, method="tasks")
        x = x.map_blocks(slowly, meta=x._meta)
        return self.client.compute((x @ x.T - x.sum(axis=0)).cumsum(axis=1)).result()

    def digest(self, name):
        output = np.ascontiguousarray(getattr(self, name)())
        assert output.size
        return output.shape, hashlib.sha256(output.data).hexdigest()


class Disturber:
    def __init__(self, pool, links, client_link):
        self.pool, self.links, self.client_link = pool, links, client_link
        self.stopping = threading.Event()

    def run(self, blows, chance):
        for blow in blows:
            name, pid = self.victim(chance)
            if self.stopping.is_set():
                return
            self.strike(blow, name, pid)

    def victim(self, chance):
        def at_work():
            devices = [d for d in self.pool.status() if d["state"] == "working" and d["pid"]]
            return devices or self.stopping.is_set()

        # Give the pool time to finish something, as owners who come and go would.
        time.sleep(chance.uniform(0, 1))
        if (devices := wait_for(at_work, "a worker at work")) is True:
            return None, None
        device = chance.choice(devices)
        return device["name"], device["pid"]

    def strike(self, blow, name, pid):
        agent, link = self.pool.agents[name], self.links[name]
        family = psutil.Process(agent.pid).children(recursive=True)
        worker = [process for process in family if process.pid == pid]
        match blow:
            case "cut client":
                self.client_link.cut()
                return
            case "evict":
                agent.evict()
            case "kill worker":
                for process in worker:
                    process.kill()
            case "freeze worker":
                for process in worker:
                    process.suspend()
            case "kill agent":
                agent.kill()
                self.pool.add_agent(name, wait=False, address=link.address)
            case "cut":
                link.cut()
            case "stall":
                link.stall()
        wait_for(lambda: agent.device().get("pid") != pid, f"the scheduler to notice: {blow}")
        link.flow()


def run(folder, blows, seed, agents=3, samples=2**21, names=Jobs.NAMES):
    """How often each job ran, how many outputs differed, and how many tasks had to run again."""
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(Pool(folder))
        links = {f"desk{i}": stack.enter_context(Link(pool.address)) for i in range(agents)}
        for name, link in links.items():
            pool.add_agent(name, wait=False, address=link.address)
        for agent in pool.agents.values():
            agent.worker_pid()
        # Dask cancels a plain client's futures when its connection goes, so only ours is cut.
        client_link = stack.enter_context(Link(pool.address))
        jobs = Jobs(folder, stack.enter_context(Grid(client_link.address)), pool.client(), samples)
        undisturbed = {name: jobs.digest(name) for name in names}

        disturber = Disturber(pool, links, client_link)
        thread = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(disturber.stopping.set)
        chance, runs, wrong = random.Random(seed), Counter(), Counter()
        for i, name in enumerate(names):
            disturbing = thread.submit(disturber.run, blows[i :: len(names)], chance)
            while not disturbing.done():
                runs[name] += 1
                wrong[name] += jobs.digest(name) != undisturbed[name]
            disturbing.result()
        return runs, wrong, sum(row["lost_tasks"] for row in pool.call("gpugrid_report")["users"])


def evict_one_task(pool, times, evict=Agent.evict):
    """The result of a task that is evicted `times` times, and how often it started."""
    folder = Path(tempfile.mkdtemp(dir=pool.folder))
    starts, enough = folder / "starts", folder / "enough"
    starts.touch()

    def task():
        with open(starts, "a") as stream:
            stream.write("x")
        while not enough.exists():
            time.sleep(0.02)
        return "finished"

    future = pool.client().submit(task, pure=False)
    for count in range(1, times + 1):
        wait_for(lambda n=count: starts.stat().st_size >= n or future.done(), "the task to start")
        holder = wait_for(lambda: [d for d in pool.status() if d["state"] == "working"])[0]
        evict(pool.agents[holder["name"]])
    enough.touch()
    return future.result(timeout=120), starts.stat().st_size


def main(seed=0, count=200):
    blows = list(itertools.islice(itertools.cycle(Counter(BLOWS).elements()), count))
    random.Random(seed).shuffle(blows)
    print(f"seed {seed}:", ", ".join(f"{n} {blow}" for blow, n in Counter(blows).most_common()))
    with tempfile.TemporaryDirectory() as folder:
        runs, wrong, lost = run(Path(folder), blows, seed)
    for name in runs:
        print(f"{name:<11} {runs[name]:>4} runs, {wrong[name]} differ from the undisturbed one")
    print(f"{lost} runs and results were lost with a worker, and made again", flush=True)
    with tempfile.TemporaryDirectory() as folder, Pool(folder, ["a", "b"]) as pool:
        print("one task evicted 20 times: {}, at start {}".format(*evict_one_task(pool, 20)))
    return wrong.total() > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
