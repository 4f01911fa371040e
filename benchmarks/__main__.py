"""`python -m benchmarks NAME`. Those that users run are in `gpugrid bench`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gpugrid.cli.bench import Folder, gpu_or_cpu, show
from gpugrid.errors import GridError
from gpugrid.flags import Device
from gpugrid.units import parse_size

app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False)

Size = Annotated[str, typer.Option("--size", metavar="SIZE", help="Of the input.")]


class _HarvestCase(StrEnum):
    EVICTING = "evicting"
    MONTH = "month"
    SAVING = "saving"
    TRAVEL = "travel"


class _QueueCase(StrEnum):
    TRUE = "true"
    PYTHON = "python"
    MAP = "map"
    JOBS = "jobs"


@app.command()
def queue(
    case: Annotated[
        list[_QueueCase] | None, typer.Option(help="May be repeated; by default all.")
    ] = None,
    peers: Annotated[
        Path, typer.Option(metavar="PYTHON", exists=True, help="One with ray and hyperqueue.")
    ] = Path(sys.executable),
    share: Annotated[float, typer.Option(min=0.05, help="Of each case's usual size.")] = 1.0,
) -> None:
    """Short tasks against Ray, HyperQueue and stock Dask, as root; and many small jobs."""
    from benchmarks import queues

    python = peers.absolute()
    runs = {
        _QueueCase.TRUE: queues.programs(["true"], round(10_000 * share), python),
        _QueueCase.PYTHON: queues.programs(
            [sys.executable, "-c", "pass"], round(1000 * share), python
        ),
        _QueueCase.MAP: queues.calls(round(10_000 * share), python),
        _QueueCase.JOBS: queues.small_jobs(round(300 * share)),
    }
    for each in case or _QueueCase:
        show(runs[each])


@app.command()
def lab(
    desks: Annotated[int, typer.Option(min=10, max=5000, help="With 100 tasks for each.")] = 1000,
    seconds: Annotated[int, typer.Option(min=10, help="Once all have joined.")] = 60,
) -> None:
    """How soon a freed desk has its task, among simulated desks that come and go."""
    from benchmarks.lab import run

    show(run(desks, seconds))


class _StartCase(StrEnum):
    COMMANDS = "commands"
    TASKS = "tasks"
    RESUMING = "resuming"


@app.command()
def start(
    case: Annotated[
        list[_StartCase] | None, typer.Option(help="May be repeated; by default all.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Of each task's start.")] = 3,
    python: Annotated[str, typer.Option(help="One that has Transformers.")] = sys.executable,
    model: Annotated[str, typer.Option(help="To resume.")] = "openai-community/gpt2",
    device: Device = None,
) -> None:
    """Whole commands, a task's start on a desk that becomes idle, and a resumed GPT-2 run."""
    from benchmarks.start import commands, resuming, tasks

    runs = {
        _StartCase.COMMANDS: commands.run(),
        _StartCase.TASKS: tasks.run(gpu_or_cpu(device), rounds),
        _StartCase.RESUMING: resuming.run(gpu_or_cpu(device), python, model, rounds),
    }
    for each in case or _StartCase:
        show(runs[each])


@app.command()
def plot() -> None:
    """Draw the first table of docs/benchmarks.md."""
    from benchmarks.plot import draw

    print(draw())


@app.command()
def chunks(
    passes: Annotated[int, typer.Option(min=1, help="How often the 1 GB array is sent.")] = 50,
    plot: Annotated[str | None, typer.Option(metavar="OUT.png", help="Draw the sweep.")] = None,
    folder: Folder = None,
) -> None:
    """Throughput and latency by chunk size, a live pipe, and Welch's method."""
    from benchmarks.chunks import run

    show(run(passes, plot, folder))


@app.command()
def welch(size: Size = "2GiB", folder: Folder = None, device: Device = None) -> None:
    """Welch spectra of 256 to 65,536 points, of 8-bit and 16-bit recordings, against the link."""
    from benchmarks import sizes

    show(sizes.welch(gpu_or_cpu(device), parse_size(size), folder))


@app.command()
def templates(
    samples: Annotated[int, typer.Option(min=2**21, help="Of the input.")] = 2**25,
    device: Device = None,
) -> None:
    """Correlate and filter with templates of 64 to 65,536 samples, against oaconvolve."""
    from benchmarks import sizes

    show(sizes.templates(gpu_or_cpu(device), samples))


@app.command()
def streams(
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Sets of tasks for each case.")] = 3,
    folder: Folder = None,
) -> None:
    """Your own functions in each order, against a plain loop and dask-cuda."""
    from benchmarks.streams.run import run

    show(run(seeds, folder))


@app.command()
def harvest(
    case: Annotated[
        list[_HarvestCase] | None,
        typer.Option(help="May be repeated; by default all but travel, which needs root."),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Simulated labs.")] = 2,
    size: Annotated[str, typer.Option("--size", metavar="SIZE", help="Of a save.")] = "1GiB",
    device: Device = None,
) -> None:
    """How much of the time that desks lend is kept, however often their owners return."""
    from benchmarks.harvest import evicting, month, saving, travel

    runs = {
        _HarvestCase.EVICTING: evicting.run(),
        _HarvestCase.MONTH: month.run(range(seeds)),
        _HarvestCase.SAVING: saving.run(gpu_or_cpu(device), parse_size(size)),
        _HarvestCase.TRAVEL: travel.run(parse_size(size)),
    }
    for each in case or [x for x in _HarvestCase if x != _HarvestCase.TRAVEL]:
        show(runs[each])


@app.command()
def scale() -> None:
    """The scheduler's CPU time for up to 1,000 workers, against stock Dask."""
    from benchmarks.scale import run

    show(run())


@app.command()
def dask_cuda(size: Size = "4GiB", folder: Folder = None) -> None:
    """A cached file to its mean spectrum, against dask-cuda."""
    from benchmarks.dask_cuda_peer import mean_spectrum

    show(mean_spectrum(parse_size(size), folder))


@app.command()
def direct(size: Size = "4GiB", device: Device = None) -> None:
    """Arrays to a worker and back, against stock Dask with `direct=True`."""
    from benchmarks.dask_direct import run

    show(run(gpu_or_cpu(device), parse_size(size)))


if __name__ == "__main__":
    try:
        app()
    except GridError as error:
        sys.exit(f"benchmarks: {error}")
