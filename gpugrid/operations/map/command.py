"""`gpugrid submit map`."""

import ast
import contextlib
import sys
from typing import Annotated, Any

import typer

from gpugrid import config
from gpugrid import flags as options
from gpugrid.errors import InputError, JobError
from gpugrid.flags import option
from gpugrid.operations.submitting import open_job, report

app = typer.Typer()


@app.command("map")
def map_(
    function: Annotated[
        str, typer.Argument(metavar="FILE.py:FUNCTION", help="It takes an array, and returns some.")
    ],
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT.npy...", help="One for each call.")],
    out: Annotated[str, option("DIR", "Gets a result named after each input.", "-o", "--out")],
    order: Annotated[
        str,
        option("ORDER", "auto (default), organ-pipe, ascending, descending or given.", "--order"),
    ] = "auto",
    shared: Annotated[
        list[str] | None,
        option("NAME=VALUE", "An argument for every call: a .npy file, a number or text."),
    ] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Go on after an input fails.")
    ] = False,
    trace: Annotated[str | None, option("OUT.json", "Write a timeline for Perfetto.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Skip the inputs that have a result.")
    ] = False,
    force: options.Force = False,
    scheduler: options.Scheduler = None,
    device: options.Device = None,
    require: options.Require = None,
    rank: options.Rank = None,
    wait: options.Wait = None,
    config_file: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Run your own CuPy function on each of many arrays."""
    settings = config.load(
        config_file, scheduler=scheduler, device=device, require=require, rank=rank, wait=wait
    )
    from gpugrid.operations.map.folder import Folder
    from gpugrid.operations.map.options import MapOptions
    from gpugrid.operations.map.packing import check_npy, make_program
    from gpugrid.operations.map.read_script import read_script

    wanted = MapOptions(order=order, errors="return" if keep_going else "raise")
    script = read_script(function)
    program = make_program(script, dict(map(_argument, shared or ())))
    sizes = [check_npy(path, tolerant=keep_going) for path in inputs]
    folder = Folder(out, inputs, force, resume)
    if trace is not None:
        folder.protect(trace)

    from gpugrid.operations.map.files import save_results
    from gpugrid.operations.map.trace import Trace

    sys.path.append(script.folder)  # the embedded worker finds the script's packages there
    with contextlib.ExitStack() as stack:
        timeline = None if trace is None else stack.enter_context(Trace(trace, force or resume))
        folder.create()
        total = sum(sizes[position] for position in folder.wanted)
        job = stack.enter_context(open_job(settings, "map", total, isolate=True))
        failed = save_results(job, program, inputs, folder, wanted, timeline, options.say)
    report(job, as_json)
    if failed:
        raise JobError(
            f"{failed} of {len(inputs)} inputs failed; --resume runs only those without a result"
        )


def _argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise InputError(f"--shared {text!r} has no name; write it like weights=w.npy or n=3")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return name, value
