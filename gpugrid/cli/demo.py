"""`gpugrid demo`."""

from typing import Annotated

import typer

from gpugrid import flags

app = typer.Typer()


@app.command()
def demo(
    plot: Annotated[
        str | None,
        typer.Option(metavar="OUT.png", help="Where to draw; by default a new gpugrid-demo.png."),
    ] = None,
    force: flags.Force = False,
    scheduler: flags.Scheduler = None,
    device: flags.Device = None,
    config_file: flags.Config = None,
) -> None:
    """Make a signal, run it through a grid, check it, and draw it."""
    from gpugrid.demo import run_demo
    from gpugrid.grid import Grid

    with Grid(scheduler, device=device, config_file=config_file) as grid:
        for line in run_demo(grid, plot, force):
            print(line)
