"""The command line: parse, call, print. Commands import what they need when they run."""

import logging
import os
import signal
import sys
from typing import NoReturn

import typer

from gpugrid.cli import admin, bench, demo, fft, owner, pool, search, submit_map
from gpugrid.cli.options import say
from gpugrid.errors import GridError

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


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def main() -> NoReturn:
    client_log = logging.getLogger("gpugrid.client")
    client_log.addHandler(_Notes())
    client_log.propagate = False
    try:
        app(prog_name="gpugrid")
    except GridError as error:
        say(f"gpugrid: {error}")
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(os.EX_OK)
