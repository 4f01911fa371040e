"""Every command. Each imports what it needs when it runs."""

import logging
from typing import Annotated

import typer

from gpugrid.cli import admin, bench, demo, owner, pool
from gpugrid.flags import say
from gpugrid.operations.fft import command as fft
from gpugrid.operations.map import command as submit_map
from gpugrid.operations.search import command as search

app = typer.Typer(
    help="Turns the idle GPUs on a lab's desks into a Dask cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
submit = typer.Typer(help="Run a job on the grid.", no_args_is_help=True, rich_markup_mode=None)
for job in (fft, search, submit_map):
    submit.add_typer(job.app)
app.add_typer(submit, name="submit")
for group in (demo, pool, owner, admin):
    app.add_typer(group.app)
app.add_typer(bench.app, name="bench")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata  # late: it is slow to load

        print(f"gpugrid {metadata.version('gpugrid')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def run() -> None:
    client_log = logging.getLogger("gpugrid.client")
    client_log.addHandler(_Notes())
    client_log.propagate = False
    app(prog_name="gpugrid")
