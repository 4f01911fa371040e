"""Options and output that several commands share."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from gpugrid.errors import printable
from gpugrid.terminal import without_bar

Config = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="Settings, in TOML.")]
Scheduler = Annotated[
    str | None, typer.Option("--scheduler", metavar="ADDRESS", help="The grid's scheduler.")
]
Device = Annotated[
    str | None, typer.Option("--device", metavar="gpu|cpu", help="Insist on GPUs or on CPUs.")
]
State = Annotated[Path | None, typer.Option("--state", metavar="DIR", help="Where state is kept.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Force = Annotated[bool, typer.Option("--force", help="Replace what exists.")]


def option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


def say(message: str) -> None:
    """Tell the user something, apart from the results."""
    with without_bar():
        print(printable(message), file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False))
