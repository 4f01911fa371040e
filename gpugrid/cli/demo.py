"""`gpugrid demo`."""

from typing import Annotated

import typer

from gpugrid import flags as options

app = typer.Typer()


@app.command()
def demo(
    plot: Annotated[
        str | None,
        typer.Option(metavar="OUT.png", help="Where to draw; by default a new gpugrid-demo.png."),
    ] = None,
    force: options.Force = False,
    scheduler: options.Scheduler = None,
    device: options.Device = None,
    config_file: options.Config = None,
) -> None:
    """Make a signal, run it through a grid, check it, and draw it."""
    from gpugrid.demo import run_demo
    from gpugrid.grid import Grid

    with Grid(scheduler, device=device, config_file=config_file) as grid:
        for line in run_demo(grid, plot, force):
            print(line)
