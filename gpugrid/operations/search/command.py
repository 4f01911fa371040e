"""`gpugrid submit search`."""

import contextlib
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from gpugrid import config
from gpugrid import flags as options
from gpugrid.errors import InputError
from gpugrid.flags import option
from gpugrid.operations.submitting import open_job, report

if TYPE_CHECKING:
    from gpugrid.operations.search.plan import Plan

app = typer.Typer()

_MAX_CONTEXT = 4096


@app.command()
def search(
    input: Annotated[
        str | None, typer.Argument(metavar="[INPUT]", help="A file or block device; - or a FIFO.")
    ] = None,
    pid: Annotated[int | None, option("PID", "Search this process's memory.", "--pid")] = None,
    text: Annotated[list[str] | None, option("S", "Text to find. May be repeated.")] = None,
    hex: Annotated[
        list[str] | None, option("'DE AD ?? EF'", "Bytes to find. May be repeated.")
    ] = None,
    patterns: Annotated[str | None, option("FILE", "Up to 100,000 patterns, one a line.")] = None,
    type: Annotated[str | None, option("T", "i8 to i64, u8 to u64, f16 to f64; i32be.")] = None,
    where: Annotated[str | None, option("EXPR", "Values to find: '10 <= v < 20'.")] = None,
    encoding: Annotated[str, option("NAME", "utf-8 (default), utf-16le, utf-16be, hex.")] = "utf-8",
    ignore_case: Annotated[
        bool, typer.Option("-i", "--ignore-case", help="A to Z match a to z.")
    ] = False,
    align: Annotated[int | None, option("N", "Only offsets that are multiples of N.")] = None,
    within: Annotated[str | None, option("EARLIER.npy", "Only that result's offsets.")] = None,
    count: Annotated[bool, typer.Option("-c", "--count", help="Print how many.")] = False,
    max_count: Annotated[int | None, option("N", "Stop at N hits.", "-m", "--max-count")] = None,
    context: Annotated[int | None, option("N", "Show each hit, with N bytes each side.")] = None,
    out: Annotated[str | None, option("OUT.npy", "Save the offsets.", "-o", "--out")] = None,
    chunk: Annotated[str, option("auto|SIZE", "Input bytes in each chunk.")] = "auto",
    send_memory: Annotated[
        bool, typer.Option("--send-memory", help="Let --pid's memory go to the grid's machines.")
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
    """Find bytes or values, and print their offsets. Exits with 1 if there are none."""
    settings = config.load(
        config_file, scheduler=scheduler, device=device, require=require, rank=rank, wait=wait
    )
    out = None if out == "-" else out
    if sum(given is not None for given in (text, hex, patterns, where)) != 1:
        raise InputError("say what to find with one of --text, --hex, --patterns, --type --where")
    if hex and encoding not in ("utf-8", "hex"):
        raise InputError("--encoding applies to text, not to --hex; leave it out")
    if out is not None and not out.lower().endswith(".npy"):
        raise InputError(f"-o {out}: name a .npy file, or redirect standard output to get text")
    with contextlib.suppress(OSError):
        if out and input and os.path.samefile(out, input):
            raise InputError(f"{out} is the input; choose another output")
    if context is not None and (count or out or not 0 <= context <= _MAX_CONTEXT):
        raise InputError(f"--context takes 0 to {_MAX_CONTEXT}, and neither --count nor -o")

    from gpugrid.data.output_file import OutputFile
    from gpugrid.operations.search import printing, results
    from gpugrid.operations.search.operation import SearchRun
    from gpugrid.operations.search.patterns import read_patterns
    from gpugrid.operations.search.plan import SearchOptions, make_plan

    typed = text or hex
    pattern = typed[0] if typed and len(typed) == 1 else typed
    wanted = SearchOptions(
        pattern=pattern if patterns is None else read_patterns(patterns),
        type=type,
        where=where,
        encoding="hex" if hex else encoding,
        ignore_case=ignore_case,
        align=align,
        within=within,
        count=count and out is None,
        max_count=max_count,
        pid=pid,
        chunk=chunk,
    )
    plan = make_plan(input, wanted)
    printer = printing.Printer(plan.needles, context, as_json)
    try:
        with contextlib.ExitStack() as stack:
            file = None if out is None else stack.enter_context(OutputFile(out, force))
            settings = _place(settings, plan, stays_here=pid is not None and not send_memory)
            job = stack.enter_context(open_job(settings, "search", plan.haystack.size))
            if file:
                error = results.save(job, plan, file)
            else:
                run = SearchRun(job, plan, margin=context or 0)
                error = results.deliver(job, plan, run, printer.add)
        matches = job.summary.details["matches"]
        if as_json and not (count or out):
            printer.finish(job.summary.as_dict())
        else:
            if count and not as_json:
                printing.write(f"{matches}\n")
            report(job, as_json)
    except BrokenPipeError:
        return
    if error:
        raise error
    raise typer.Exit(0 if matches else 1)


def _place(settings: config.Settings, plan: "Plan", stays_here: bool) -> config.Settings:
    is_local = settings.scheduler in (None, "local")
    if stays_here and not is_local:
        options.say("searching on this machine; --send-memory would let the memory go to the grid")
        settings, is_local = replace(settings, scheduler=None, require=None, rank=None), True
    if is_local and settings.device == "auto" and not settings.require and plan.is_sooner_on_cpu:
        options.say("using the CPU: no GPU would finish this sooner, start-up included")
        return replace(settings, device="cpu")
    return settings
