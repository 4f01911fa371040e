"""The options that say how to read a recording."""

from typing import Annotated, TypedDict

from gpugrid.options import Option


class ReadOptions(TypedDict, total=False):
    """What the samples are, and which of them to use."""

    format: Annotated[str | None, Option("Raw samples: cf32, ci16, cu8, f32, ...", "TYPE")]
    rate: Annotated[float | str | None, Option("The sample rate, such as 2.4M.", "HZ")]
    center: Annotated[float | str | None, Option("The centre frequency.", "HZ")]
    channel: Annotated[int | None, Option("Only this channel, from 0.", "K")]
    iq: Annotated[bool, Option("Two channels are I and Q.")]
    axis: Annotated[int | None, Option("The time axis of a 2-D array of channels.", "0|1")]
    integers: Annotated[
        str | None, Option("Scale integers to ±1, or keep them as they are.", "samples|numbers")
    ]
    start: Annotated[int | str | None, Option("A time (1.5s) or a count of samples.", "AT")]
    duration: Annotated[int | str | None, Option("A time or a count of samples.", "SPAN")]
