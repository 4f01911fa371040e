"""`gpugrid bench streams`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def streams(
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Sets of tasks for each case.")] = 3,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir", metavar="DIR", exists=True, file_okay=False, help="Where scratch files go."
        ),
    ] = None,
) -> None:
    """Your own functions in each order, against a plain loop and dask-cuda."""
    from gpugrid.bench.streams.run import run

    for line in run(seeds, folder):
        print(line, flush=True)
