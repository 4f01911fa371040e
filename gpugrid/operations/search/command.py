"""`gpugrid submit search`."""

import contextlib
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Unpack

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
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT...]", help="Files, folders or block devices; - or a FIFO."),
    ] = None,
    text: Annotated[list[str] | None, option("S", "Text to find. May be repeated.")] = None,
    patterns: Annotated[str | None, option("FILE", "Up to 100,000 patterns, one a line.")] = None,
    context: Annotated[int | None, option("N", "Show each hit, with N bytes each side.")] = None,
    out: Annotated[
        str | None, option("OUT.npy", "Save the offsets; a folder for many.", "-o", "--out")
    ] = None,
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
    input = inputs[0] if inputs else None

    from gpugrid.operations.common.many import are_many

    is_many = bool(inputs and are_many(inputs, out))
    if out is not None and not is_many and not out.lower().endswith(".npy"):
        raise InputError(f"-o {out}: name a .npy file, or redirect standard output to get text")
    with contextlib.suppress(OSError):
        if out and input and os.path.samefile(out, input):
            raise InputError(f"{out} is the input; choose another output")
    if context is not None and (count or out or not 0 <= context <= _MAX_CONTEXT):
        raise InputError(f"--context takes 0 to {_MAX_CONTEXT}, and neither --count nor -o")

    from gpugrid.data.output_file import OutputFile
    from gpugrid.operations.common.targets import print_out
    from gpugrid.operations.search import printing, results
    from gpugrid.operations.search.operation import Search
    from gpugrid.operations.search.patterns import read_patterns

    typed = text or hex
    pattern = typed[0] if typed and len(typed) == 1 else typed
    options["hex"], options["count"] = None, count and out is None
    options["encoding"] = "hex" if hex else options["encoding"]
    pattern = pattern if patterns is None else read_patterns(patterns)
    if inputs and is_many:
        _search_many(inputs, pattern, options, settings, context, out, prints_count=count)
        return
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
                print_out(f"{search.count}\n")
            report(search, as_json)
    except BrokenPipeError:
        return
    if error:
        raise error
    raise typer.Exit(0 if search.count else 1)


def _search_many(
    inputs: list[str],
    pattern: Any,
    options: _Flags,
    settings: Settings,
    context: int | None,
    out: str | None,
    prints_count: bool,
) -> None:
    from gpugrid.data.output_file import OutputFile
    from gpugrid.operations.common import many
    from gpugrid.operations.common.destination import Outputs
    from gpugrid.operations.search.operation import Search
    from gpugrid.operations.search.plan import make_plan
    from gpugrid.operations.search.printed import PrintedSearch
    from gpugrid.operations.search.printing import Printer

    if options["pid"] is not None or options["within"] is not None:
        raise InputError("--pid and --within are about one input; name only one")
    found, as_json = many.find_inputs(inputs, [out], recordings=False), options["json"]
    folders, plan = many.OutputFolders(found, Outputs(out)), make_plan(inputs[0], pattern, options)
    printer = Printer(plan.wanted, context, as_json)

    def open_run(each: many.NamedInput) -> PrintedSearch:
        search = Search(each.path, plan, options, margin=context or 0)
        path = folders.prepare(each).path
        file = OutputFile(path, options["force"]) if path else None
        return PrintedSearch(search, printer, file, prints_count and not as_json)

    with contextlib.suppress(BrokenPipeError):
        series = many.run_many(Search, found, open_run, settings)
        details = series.summary.details
        details["matches"] = sum(each.get("matches", 0) for each in details["inputs"])
        if as_json and not (prints_count or out):
            printer.finish(series.summary.as_dict())
        else:
            report(series, as_json)
        many.check_all_done(series)
        raise typer.Exit(0 if details["matches"] else 1)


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
