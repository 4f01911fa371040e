"""`gpugrid bench`: each benchmark runs gpugrid and its peers on this machine's GPU."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from gpugrid.cli import bench_evict
from gpugrid.units import parse_size

app = typer.Typer(help="Measure gpugrid beside its peers.", no_args_is_help=True)
app.add_typer(bench_evict.app)

_SEARCH_SIZES = ("4MB", "400MB", "2GB", "16GB")

Folder = Annotated[
    Path | None,
    typer.Option(
        "--dir", metavar="DIR", exists=True, file_okay=False, help="Where scratch files go."
    ),
]


def show(lines: Iterable[object]) -> None:
    for line in lines:
        print(line, flush=True)


@app.command()
def fft(
    size: Annotated[str, typer.Option("--size", metavar="SIZE", help="Of the input.")] = "4GiB",
    folder: Folder = None,
) -> None:
    """32-point FFTs against the link, CuPy, SciPy, dask-cuda and a file copy."""
    from gpugrid.bench.fft import run

    show(run(parse_size(size), folder))


@app.command()
def chunks(
    passes: Annotated[int, typer.Option(min=1, help="How often the 1 GB array is sent.")] = 50,
    plot: Annotated[str | None, typer.Option(metavar="OUT.png", help="Draw the sweep.")] = None,
    folder: Folder = None,
) -> None:
    """Throughput and latency by chunk size, a live pipe, and Welch's method."""
    from gpugrid.bench.chunks import run

    show(run(passes, plot, folder))


@app.command()
def kernels(
    size: Annotated[
        list[int] | None, typer.Option(min=1, max=32, help="Points; may be repeated.")
    ] = None,
) -> None:
    """The fused small transform against cuFFT with separate passes."""
    from gpugrid.bench.kernels import run

    show(run(size or [2, 8, 13, 19, 23, 31, 32]))


@app.command()
def search(
    size: Annotated[
        list[str] | None,
        typer.Option(
            "--size",
            metavar="SIZE",
            help=f"May be repeated; by default {', '.join(_SEARCH_SIZES)}.",
        ),
    ] = None,
    folder: Folder = None,
) -> None:
    """Values and patterns against NumPy, CuPy, ripgrep, Aho-Corasick and our CPU back end."""
    sizes = [parse_size(each) for each in size or _SEARCH_SIZES]

    from gpugrid.bench.search.run import run

    show(run(sizes, folder))


@app.command()
def streams(
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Sets of tasks for each case.")] = 3,
    folder: Folder = None,
) -> None:
    """Your own functions in each order, against a plain loop and dask-cuda."""
    from gpugrid.bench.streams.run import run

    show(run(seeds, folder))
