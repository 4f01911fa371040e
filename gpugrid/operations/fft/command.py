"""`gpugrid submit fft`."""

import os
from typing import Annotated

import typer

from gpugrid import config
from gpugrid import flags as options
from gpugrid.errors import JobError
from gpugrid.flags import option
from gpugrid.operations.submitting import open_job, report

app = typer.Typer()


@app.command()
def fft(
    input: Annotated[
        str, typer.Argument(metavar="INPUT", help=".npy, WAV, SigMF or raw samples; - or a FIFO.")
    ],
    size: Annotated[int, option("N", "Samples in each transform, 1 to 2^24.")],
    out: Annotated[
        str | None,
        option("FILE", "A .npy or .csv file, or - for bare rows as they finish.", "-o", "--out"),
    ] = None,
    output: Annotated[
        str | None, option("KIND", "complex (the default), power, or its mean or max.")
    ] = None,
    format: Annotated[str | None, option("TYPE", "Raw samples: cf32, ci16, cu8, f32, ...")] = None,
    rate: Annotated[str | None, option("HZ", "The sample rate, such as 2.4M.")] = None,
    center: Annotated[str | None, option("HZ", "The centre frequency.")] = None,
    channel: Annotated[int | None, option("K", "Only this channel, from 0.")] = None,
    iq: Annotated[bool, typer.Option("--iq", help="Two channels are I and Q.")] = False,
    hop: Annotated[int | None, option("H", "Samples between frames; by default the size.")] = None,
    window: Annotated[str | None, option("NAME", "One of SciPy's: hann, or kaiser,8.")] = None,
    tail: Annotated[str, option("drop|pad", "What to do with a part-filled end.")] = "drop",
    inverse: Annotated[bool, typer.Option("--inverse", help="The inverse transform.")] = False,
    shift: Annotated[bool, typer.Option("--shift", help="Frequencies in ascending order.")] = False,
    db: Annotated[bool, typer.Option("--db", help="Power in decibels.")] = False,
    scaling: Annotated[str, option("KIND", "raw, or spectrum or density as in Welch's.")] = "raw",
    average: Annotated[int | None, option("K", "One row for each K frames.")] = None,
    start: Annotated[str | None, option("AT", "A time (1.5s) or a count of samples.")] = None,
    duration: Annotated[str | None, option("SPAN", "A time or a count of samples.")] = None,
    chunk: Annotated[str, option("auto|SIZE", "Input bytes in each chunk.")] = "auto",
    latency: Annotated[str | None, option("TIME", "For a stream: each row's deadline.")] = None,
    plot: Annotated[str | None, option("OUT.png", "Draw the spectrum or waterfall.")] = None,
    axes: Annotated[str | None, option("OUT.json", "Write the axes and settings.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with an unfinished -o.")] = False,
    force: options.Force = False,
    scheduler: options.Scheduler = None,
    device: options.Device = None,
    require: options.Require = None,
    rank: options.Rank = None,
    wait: options.Wait = None,
    config_file: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Turn a recording into spectra."""
    from gpugrid.readers.opening import open_recording

    settings = config.load(
        config_file, scheduler=scheduler, device=device, require=require, rank=rank, wait=wait
    )
    recording = open_recording(input, format=format, rate_hz=rate, center_hz=center, iq=iq)

    from gpugrid.operations.fft.destination import STDOUT, STDOUT_CSV, Outputs
    from gpugrid.operations.fft.options import FftOptions
    from gpugrid.operations.fft.run import FftRun, plan_for

    if output is None and (out or "").lower().endswith(".csv"):
        output = "mean"
    fft_options = FftOptions(
        size=size,
        output=output,
        hop=hop,
        window=window,
        tail=tail,
        inverse=inverse,
        shift=shift,
        db=db,
        scaling=scaling,
        average=average,
        channel=channel,
        start=start,
        duration=duration,
        chunk=chunk,
        latency=latency,
    )
    named = out
    if out is None and plot is None:
        stem = "stdin" if input == "-" else os.path.splitext(os.path.basename(input))[0]
        is_text = plan_for(recording, fft_options).is_one_row and not as_json
        out = STDOUT_CSV if is_text else f"{stem}.fft.npy"
    outputs = Outputs(out, plot=plot, axes=axes, force=force, resume=resume)
    try:
        with (
            FftRun(recording, fft_options, outputs) as run,
            open_job(settings, "fft", run.bytes_left) as job,
        ):
            run.run(job)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        if unfinished := plot or axes:
            raise JobError(f"{unfinished} was not written; read the rows to their end") from None
        return
    if named is None and out not in (None, STDOUT_CSV):
        options.say(f"wrote {out}")
    report(job, as_json, stdout_is_taken=out == STDOUT)
