"""`gpugrid submit fft`."""

import os
from typing import Annotated, Unpack

import typer

from gpugrid.errors import JobError
from gpugrid.flags import option, say
from gpugrid.operations.fft.options import FftOptions
from gpugrid.operations.submitting import SubmitOptions, load_settings, report, submit, with_flags


class _Flags(FftOptions, SubmitOptions):
    pass


@with_flags
def command(
    input: Annotated[
        str, typer.Argument(metavar="INPUT", help=".npy, WAV, SigMF or raw samples; - or a FIFO.")
    ],
    size: Annotated[int, option("N", "Samples in each transform, 1 to 2^24.")],
    out: Annotated[
        str | None,
        option("FILE", "A .npy or .csv file, or - for bare rows as they finish.", "-o", "--out"),
    ] = None,
    plot: Annotated[str | None, option("OUT.png", "Draw the spectrum or waterfall.")] = None,
    axes: Annotated[str | None, option("OUT.json", "Write the axes and settings.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with an unfinished -o.")] = False,
    **options: Unpack[_Flags],
) -> None:
    """Turn a recording into spectra."""
    from gpugrid.operations.fft.destination import STDOUT, STDOUT_CSV, Outputs
    from gpugrid.operations.fft.plan import open_input, plan_for
    from gpugrid.operations.fft.run import FftRun

    settings, recording = load_settings(options), open_input(input, options)
    if options["output"] is None and (out or "").lower().endswith(".csv"):
        options["output"] = "mean"
    plan, named = plan_for(recording, size, options), out
    if out is None and plot is None:
        stem = "stdin" if input == "-" else os.path.splitext(os.path.basename(input))[0]
        out = STDOUT_CSV if plan.is_one_row and not options["json"] else f"{stem}.fft.npy"
    outputs = Outputs(out, plot=plot, axes=axes, force=options["force"], resume=resume)
    run = FftRun(recording, plan, outputs)
    try:
        run.write(submit(run.operation, settings))
    except BrokenPipeError:  # the reader has had enough, as `head` does
        if unfinished := plot or axes:
            raise JobError(f"{unfinished} was not written; read the rows to their end") from None
        return
    if named is None and out not in (None, STDOUT_CSV):
        say(f"wrote {out}")
    report(run.operation, options["json"], stdout_is_taken=out == STDOUT)
