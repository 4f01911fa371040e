"""`gpugrid submit search`."""

import contextlib
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from gpugrid.config import Settings
from gpugrid.errors import InputError
from gpugrid.flags import option, say
from gpugrid.operations.search.options import SearchOptions
from gpugrid.operations.submitting import SubmitOptions, load_settings, report, submit, with_flags

if TYPE_CHECKING:
    from gpugrid.operations.search.operation import Search

_MAX_CONTEXT = 4096


class _Flags(SearchOptions, SubmitOptions):
    pass


@with_flags
def command(
    input: Annotated[
        str | None, typer.Argument(metavar="[INPUT]", help="A file or block device; - or a FIFO.")
    ] = None,
    text: Annotated[list[str] | None, option("S", "Text to find. May be repeated.")] = None,
    patterns: Annotated[str | None, option("FILE", "Up to 100,000 patterns, one a line.")] = None,
    context: Annotated[int | None, option("N", "Show each hit, with N bytes each side.")] = None,
    out: Annotated[str | None, option("OUT.npy", "Save the offsets.", "-o", "--out")] = None,
    **options: Unpack[_Flags],
) -> None:
    """Find bytes or values, and print their offsets. Exits with 1 if there are none."""
    settings, count, as_json = load_settings(options), options["count"], options["json"]
    hex = list(options["hex"] or ()) or None
    out = None if out == "-" else out
    if sum(given is not None for given in (text, hex, patterns, options["where"])) != 1:
        raise InputError("say what to find with one of --text, --hex, --patterns, --type --where")
    if hex and options["encoding"] not in ("utf-8", "hex"):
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
    from gpugrid.operations.search.operation import Search
    from gpugrid.operations.search.patterns import read_patterns

    typed = text or hex
    pattern = typed[0] if typed and len(typed) == 1 else typed
    options["hex"], options["count"] = None, count and out is None
    options["encoding"] = "hex" if hex else options["encoding"]
    pattern = pattern if patterns is None else read_patterns(patterns)
    search = Search(input, pattern, options, margin=context or 0)
    printer = printing.Printer(search.plan.wanted, context, as_json)
    stays_here = options["pid"] is not None and not options["send_memory"]
    try:
        with OutputFile(out, options["force"]) if out else contextlib.nullcontext() as file:
            batches = submit(search, _place(settings, search, stays_here))
            if file:
                error = results.save(search, batches, file)
            else:
                error = results.deliver(search, batches, printer.add)
        if as_json and not (count or out):
            printer.finish(search.summary.as_dict())
        else:
            if count and not as_json:
                printing.write(f"{search.count}\n")
            report(search, as_json)
    except BrokenPipeError:
        return
    if error:
        raise error
    raise typer.Exit(0 if search.count else 1)


def _place(settings: Settings, search: "Search", stays_here: bool) -> Settings:
    is_local = settings.scheduler in (None, "local")
    if stays_here and not is_local:
        say("searching on this machine; --send-memory would let the memory go to the grid")
        settings, is_local = replace(settings, scheduler=None, require=None, rank=None), True
    is_free = is_local and settings.device == "auto" and not settings.require
    if is_free and search.plan.is_sooner_on_cpu(search.total_bytes):
        say("using the CPU: no GPU would finish this sooner, start-up included")
        return replace(settings, device="cpu")
    return settings
