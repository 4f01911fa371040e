"""`gpugrid submit correlate`."""

import contextlib
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import typer

from gpugrid.errors import InputError, JobError
from gpugrid.flags import option, say
from gpugrid.operations.correlate.options import CorrelateOptions
from gpugrid.operations.submitting import SubmitOptions, load_settings, report, submit, with_flags

if TYPE_CHECKING:
    from gpugrid.client.operation import Operation
    from gpugrid.operations.common.destination import Outputs
    from gpugrid.operations.correlate.bank import Bank
    from gpugrid.operations.correlate.operation import Correlate
    from gpugrid.operations.correlate.records import TextTable


class _Flags(CorrelateOptions, SubmitOptions):
    pass


@with_flags
def command(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Recordings or a folder of them; - or a FIFO."),
    ],
    templates: Annotated[
        list[str], option("FILE", "A .npy, .npz or .csv file, or a recording. May be repeated.")
    ],
    out: Annotated[
        str | None, option("FILE", "A .csv or .npy file; a folder for many.", "-o", "--out")
    ] = None,
    plot: Annotated[str | None, option("OUT.png", "Draw the scores.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with an unfinished -o.")] = False,
    **options: Unpack[_Flags],
) -> None:
    """Find templates in recordings. Exits with 1 if there is no peak."""
    from gpugrid.operations.common.destination import Outputs
    from gpugrid.operations.common.many import are_many
    from gpugrid.operations.correlate.plan import load_templates

    bank = load_templates(templates[0] if len(templates) == 1 else templates, options)
    outputs = Outputs(out, plot=plot, force=options["force"], resume=resume)
    try:
        if are_many(inputs, out):
            count = _run_many(inputs, bank, outputs, options)
        else:
            count = _run_one(_open(inputs[0], bank, options), outputs, options)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        if plot:
            raise JobError(f"{plot} was not written; read the output to its end") from None
        return
    raise typer.Exit(1 if count == 0 else 0)


def _open(input: str, bank: "Bank", options: _Flags) -> "Correlate[Any]":
    from gpugrid.operations.common.reading import open_input
    from gpugrid.operations.correlate.operation import correlation
    from gpugrid.operations.correlate.plan import make_plan

    recording = open_input(input, options)
    return correlation(make_plan(recording, bank, options), recording, bank)


def _run_one(operation: "Correlate[Any]", outputs: "Outputs", options: _Flags) -> int | None:
    """Returns how many records there are; None for all scores."""
    from gpugrid.operations.common.destination import STDOUT
    from gpugrid.operations.correlate.destination import open_run
    from gpugrid.operations.correlate.records import TextRecords, TextTable

    settings, table, is_full = load_settings(options), None, operation.plan.output == "full"
    if is_named_here := is_full and not (outputs.path or outputs.plot):
        stem = os.path.splitext(os.path.basename(operation.plan.name))[0]
        outputs = replace(outputs, path=f"{stem.replace('standard input', 'stdin')}.correlate.npy")
    elif not is_full and outputs.path in (None, STDOUT):
        table, outputs = TextTable(as_json=options["json"]), replace(outputs, path=None)
    run = open_run(operation, outputs, TextRecords(table) if table else None)
    run.write(submit(operation, settings))
    if is_named_here:
        say(f"wrote {outputs.path}")
    _report(operation, table, options["json"], outputs.path == STDOUT)
    return operation.summary.details.get("count")


def _run_many(inputs: list[str], bank: "Bank", outputs: "Outputs", options: _Flags) -> int | None:
    """Records go into one table with a column for the input, unless -o is a folder."""
    from gpugrid.data.output_file import OutputFile
    from gpugrid.operations.common import many
    from gpugrid.operations.correlate.destination import open_run
    from gpugrid.operations.correlate.operation import FindPeaks
    from gpugrid.operations.correlate.records import TextRecords, TextTable

    settings, path = load_settings(options), None if outputs.path == "-" else outputs.path
    is_table = path is None or path.lower().endswith(".csv")
    if is_table and (options["output"] == "full" or outputs.resume):
        raise InputError("that takes a file for each input; name a folder for them with -o")
    found = many.find_inputs(inputs, [path, outputs.plot])
    folders = many.OutputFolders(found, replace(outputs, path=None) if is_table else outputs)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(OutputFile(path, outputs.force)) if path and is_table else None
        table = TextTable(file.write) if file else TextTable(as_json=options["json"])

        def open_one(each: many.NamedInput) -> Any:
            shared = TextRecords(table, each.path) if is_table else None
            return open_run(_open(each.path, bank, options), folders.prepare(each), shared)

        series = many.run_many(FindPeaks, found, open_one, settings)
        if file:
            file.commit()
    _report(series, table if path is None else None, options["json"])
    many.check_all_done(series)
    counts = [each.get("count") for each in series.summary.details["inputs"]]
    return None if None in counts else sum(counts)


def _report(
    operation: "Operation[Any]", printed: "TextTable | None", as_json: bool, is_raw: bool = False
) -> None:
    if printed and as_json:
        printed.end_json(operation.summary.as_dict())
    else:
        report(operation, as_json, stdout_is_taken=is_raw)
