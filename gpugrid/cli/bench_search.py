"""`gpugrid bench search`."""

from pathlib import Path
from typing import Annotated

import typer

from gpugrid.units import parse_size

app = typer.Typer()

_SIZES = ("4MB", "400MB", "2GB", "16GB")


@app.command()
def search(
    size: Annotated[
        list[str] | None,
        typer.Option(
            "--size", metavar="SIZE", help=f"May be repeated; by default {', '.join(_SIZES)}."
        ),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir", metavar="DIR", exists=True, file_okay=False, help="Where scratch files go."
        ),
    ] = None,
) -> None:
    """Values and patterns against NumPy, CuPy, ripgrep, Aho-Corasick and our CPU back end."""
    sizes = [parse_size(each) for each in size or _SIZES]

    from gpugrid.bench.search.run import run

    for line in run(sizes, folder):
        print(line, flush=True)
