"""`gpugrid submit fft`."""

import os
from dataclasses import replace
from typing import Annotated, Unpack

import typer

from gpugrid.errors import InputError, JobError
from gpugrid.flags import option, say
from gpugrid.operations.fft.options import FftOptions
from gpugrid.operations.submitting import SubmitOptions, load_settings, report, submit, with_flags


class _Flags(FftOptions, SubmitOptions):
    pass


@with_flags
def command(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Recordings or a folder of them; - or a FIFO."),
    ],
    size: Annotated[int, option("N", "Points in each transform, 1 to 2^24.")],
    out: Annotated[
        str | None,
        option("FILE", "A .npy or .csv file; - for bare rows; a folder for many.", "-o", "--out"),
    ] = None,
    plot: Annotated[str | None, option("OUT.png", "Draw the spectrum or waterfall.")] = None,
    plot_frequencies: Annotated[str | None, option("LOW:HIGH", "The range to draw, in Hz.")] = None,
    plot_db: Annotated[str | None, option("LOW:HIGH", "The levels to draw.")] = None,
    axes: Annotated[str | None, option("OUT.json", "Write the axes and settings.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with an unfinished -o.")] = False,
    **options: Unpack[_Flags],
) -> None:
    """Turn recordings into spectra."""
    from gpugrid.operations.common import many
    from gpugrid.operations.common.destination import STDOUT, STDOUT_CSV, Outputs
    from gpugrid.operations.common.reading import open_input
    from gpugrid.operations.fft.operation import StoredFft
    from gpugrid.operations.fft.plan import plan_for
    from gpugrid.operations.fft.plot import PlotRanges
    from gpugrid.operations.fft.run import FftRun, fft_of

    settings, ranges = load_settings(options), PlotRanges.of(plot_frequencies, plot_db)
    outputs = Outputs(out, plot=plot, axes=axes, force=options["force"], resume=resume)
    if many.are_many(inputs, out):
        if out is None and plot is None:
            raise InputError("each input gets a file of its own; name a folder for them with -o")
        found = many.find_inputs(inputs, [out, plot, axes])
        folders = many.OutputFolders(found, outputs)

        def open_run(each: many.NamedInput) -> FftRun:
            recording = open_input(each.path, options)
            fft = fft_of(recording, plan_for(recording, size, options), outputs.is_only_a_plot)
            return FftRun(fft, folders.prepare(each), ranges)

        series = many.run_many(StoredFft, found, open_run, settings)
        report(series, options["json"])
        return many.check_all_done(series)
    recording = open_input(input := inputs[0], options)
    if options["output"] is None and (out or "").lower().endswith(".csv"):
        options["output"] = "mean"
    plan, named = plan_for(recording, size, options), out
    if out is None and plot is None:
        stem = "stdin" if input == "-" else os.path.splitext(os.path.basename(input))[0]
        out = STDOUT_CSV if plan.is_one_row and not options["json"] else f"{stem}.fft.npy"
    outputs = replace(outputs, path=out)
    run = FftRun(fft_of(recording, plan, outputs.is_only_a_plot), outputs, ranges)
    try:
        run.write(submit(run.operation, settings))
    except BrokenPipeError:  # the reader has had enough, as `head` does
        if unfinished := plot or axes:
            raise JobError(f"{unfinished} was not written; read the rows to their end") from None
        return None
    if named is None and out not in (None, STDOUT_CSV):
        say(f"wrote {out}")
    return report(run.operation, options["json"], stdout_is_taken=out == STDOUT)
