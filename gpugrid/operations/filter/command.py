"""`gpugrid submit filter`."""

import contextlib
from typing import Annotated, Any, Unpack

import typer

from gpugrid.flags import option
from gpugrid.operations.filter.options import FilterOptions
from gpugrid.operations.submitting import SubmitOptions, load_settings, report, submit, with_flags


class _Flags(FilterOptions, SubmitOptions):
    pass


@with_flags
def command(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Recordings or a folder of them; - or a FIFO."),
    ],
    taps: Annotated[str, option("FILE", "A .npy, .csv or .txt file, or a recording.")],
    out: Annotated[
        str, option("FILE", "A .npy file; - for bare samples; a folder for many.", "-o", "--out")
    ],
    resume: Annotated[bool, typer.Option("--resume", help="Go on with an unfinished -o.")] = False,
    **options: Unpack[_Flags],
) -> None:
    """Pass recordings through an FIR filter."""
    from gpugrid.operations.common import many
    from gpugrid.operations.common.destination import STDOUT, Outputs
    from gpugrid.operations.correlate.destination import open_run
    from gpugrid.operations.filter.operation import Filter, load_taps

    settings, template = load_settings(options), load_taps(taps, options)
    outputs = Outputs(out, force=options["force"], resume=resume)
    if many.are_many(inputs, out):
        found = many.find_inputs(inputs, [out])
        folders = many.OutputFolders(found, outputs)

        def open_one(each: many.NamedInput) -> Any:
            return open_run(Filter(each.path, template, options), folders.prepare(each))

        series = many.run_many(Filter, found, open_one, settings)
        report(series, options["json"])
        many.check_all_done(series)
        return
    run = open_run(Filter(inputs[0], template, options), outputs)
    with contextlib.suppress(BrokenPipeError):  # the reader has had enough, as `head` does
        run.write(submit(run.operation, settings))
        report(run.operation, options["json"], stdout_is_taken=out == STDOUT)
