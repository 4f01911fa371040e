"""What an FFT job will do with one input: its frames, its result's shape, and its axes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.errors import InputError
from gpugrid.operations.fft import options as given
from gpugrid.operations.fft.options import FftOptions
from gpugrid.operations.fft.spec import MAX_SIZE, Spec, taper
from gpugrid.operations.sizing import SMALL_CHUNK_BYTES, chunk_bytes_of
from gpugrid.options import choice, whole
from gpugrid.readers.formats import format_name
from gpugrid.readers.opening import open_recording
from gpugrid.readers.recording import Layout, LiveRecording, Recording
from gpugrid.units import GIB, format_size

_MAX_FRAME_BYTES = 2 * GIB


@dataclass(frozen=True)
class FftPlan:
    """An FFT job as plain data."""

    name: str
    layout: Layout
    spec: Spec
    output: str
    scaling: str
    average: int | None
    pad: bool
    first_sample: int
    samples: int | None  # from there on; None, or an upper bound, for a stream
    is_live: bool
    chunk_bytes: int | None  # None for auto
    latency_s: float | None

    @property
    def is_one_row(self) -> bool:
        return self.output in ("mean", "max") and self.average is None

    @property
    def chunk_frames(self) -> int:
        return self.spec.chunk_frames(self.chunk_bytes or SMALL_CHUNK_BYTES)

    def frames_of(self, samples: int) -> int:
        """The frames that the result includes, for so many samples."""
        frames = self.spec.frames_in(samples, self.pad)
        return frames - frames % self.average if self.average and not self.pad else frames

    @property
    def frames(self) -> int:
        assert self.samples is not None
        return self.frames_of(self.samples)

    @property
    def rows(self) -> int | None:
        """None while it depends on where a stream ends."""
        if self.is_one_row:
            return 1
        return None if self.is_live else -(-self.frames // (self.average or 1))

    def shape(self, rows: int) -> tuple[int, ...]:
        channels = (self.spec.channels,) if self.spec.channels > 1 else ()
        return (*channels, *(() if self.is_one_row else (rows,)), self.spec.bins)

    def check_length(self, samples: int) -> None:
        if self.frames_of(samples):
            return
        if samples >= self.spec.size:
            raise InputError(
                f"{self.name} has {self.spec.frames_in(samples, False)} frames, fewer than"
                f" --average {self.average}; lower it, or pass --tail pad"
            )
        raise InputError(
            f"{self.name} has {samples} samples, fewer than --size {self.spec.size};"
            " lower it, or pass --tail pad"
        )

    def frequencies_hz(self) -> NDArray[np.float64]:
        """Each bin's frequency; in cycles per sample if the rate is unknown."""
        spec, rate_hz = self.spec, self.layout.rate_hz
        bins = np.arange(spec.bins, dtype=np.float64)
        if spec.two_sided:
            bins[(spec.size + 1) // 2 :] -= spec.size
        bins = np.roll(bins, spec.output_roll)
        if rate_hz is None:
            return bins / spec.size
        return bins * rate_hz / spec.size + self.center_hz

    @property
    def center_hz(self) -> float:
        """The tuning at the first sample."""
        earlier = [hz for sample, hz in self.layout.retunes if sample <= self.first_sample]
        return earlier[-1] if earlier else self.layout.center_hz or 0.0

    def seconds(self, samples: int) -> float | None:
        return samples / self.layout.rate_hz if self.layout.rate_hz else None

    def retune_warning(self) -> str | None:
        if self.is_live:
            return None
        spec, end = self.spec, self.spec.span(self.frames)
        inside = [at - self.first_sample for at, _ in self.layout.retunes]
        inside = [at for at in inside if 0 < at < end]
        if not inside:
            return None
        row_samples = spec.group * spec.hop
        mixed = [
            at for at in inside if spec.reduction and (at % row_samples or spec.size > spec.hop)
        ]
        effect = "an average mixes two tunings" if mixed else "the frequency axis fits only before"
        sample = (mixed or inside)[0] + self.first_sample
        return (
            f"{self.name} retunes at sample {sample}, so {effect};"
            " pick one capture with --start and --duration"
        )

    def settings(self) -> dict[str, Any]:
        """Everything that decides the result, as JSON data."""
        spec = self.spec
        return {
            "size": spec.size,
            "hop": spec.hop,
            "window": list(spec.window) if isinstance(spec.window, tuple) else spec.window,
            "output": self.output,
            "tail": "pad" if self.pad else "drop",
            "inverse": spec.inverse,
            "shift": spec.shift,
            "db": spec.db,
            "scaling": self.scaling,
            "average": self.average,
            "format": format_name(spec.format),
            "channels": spec.stored_channels,
            "channel": spec.channel,
            "start": self.first_sample,
            "duration": self.samples,
            "rate_hz": self.layout.rate_hz,
            "center_hz": None if self.layout.center_hz is None else self.center_hz,
        }

    def axes(self) -> dict[str, Any]:
        return {
            "frequencies_hz": self.frequencies_hz(),
            "start_s": self.seconds(self.first_sample),
            "row_s": None if self.is_one_row else self.seconds(self.spec.hop * (self.average or 1)),
            "settings": self.settings(),
        }


def open_input(samples: Any, options: FftOptions) -> Recording | LiveRecording:
    rate, center = options["rate"], options["center"]
    return open_recording(
        samples, format=options["format"], rate_hz=rate, center_hz=center, iq=options["iq"]
    )


def plan_for(recording: Recording | LiveRecording, size: int, options: FftOptions) -> FftPlan:
    samples = recording.samples if isinstance(recording, Recording) else None
    return make_plan(size, options, recording.name, recording.layout, samples)


def make_plan(
    size: int, options: FftOptions, name: str, layout: Layout, samples: int | None
) -> FftPlan:
    """`samples` is None for a stream."""
    output = given.output_of(options)
    average = None if options["average"] is None else whole("average", options["average"])
    scaling = choice("scaling", options["scaling"], "raw", "spectrum", "density")
    spec = _scaled(_spec(size, options, name, layout, output, average), scaling, layout.rate_hz)
    first, span = _span(options, name, layout, samples)
    plan = FftPlan(
        name=name,
        layout=layout,
        spec=spec,
        output=output,
        scaling=scaling,
        average=average,
        pad=choice("tail", options["tail"], "drop", "pad") == "pad",
        first_sample=first,
        samples=span,
        is_live=samples is None,
        chunk_bytes=chunk_bytes_of(options["chunk"]),
        latency_s=given.latency_of(options),
    )
    if layout.row_length and first % spec.size:
        raise InputError(f"{name} is a list of frames; make --start a multiple of {spec.size}")
    if span is not None:
        plan.check_length(span)
    return plan


def _spec(
    size: int, options: FftOptions, name: str, layout: Layout, output: str, average: int | None
) -> Spec:
    size = whole("size", size, most=MAX_SIZE)
    hop = size if options["hop"] is None else whole("hop", options["hop"])
    if layout.row_length is not None and (size, hop) != (layout.row_length,) * 2:
        raise InputError(
            f"{name} is 2-D, so its rows of {layout.row_length} are the frames; pass --size"
            f" {layout.row_length} without --hop, or give one channel as a 1-D array"
        )
    channel = None
    if options["channel"] is not None:
        channel = whole("channel", options["channel"], 0, layout.channels - 1)
    spec = Spec(
        size=size,
        hop=hop,
        format=layout.format,
        stored_channels=layout.channels,
        channel=channel,
        window=given.window_of(options, size),
        inverse=bool(options["inverse"]),
        shift=bool(options["shift"]),
        power=output != "complex",
        db=bool(options["db"]),
    )
    if (frame_bytes := max(spec.frame_bytes, size * spec.stride_bytes)) > _MAX_FRAME_BYTES:
        raise InputError(
            f"one frame of all channels takes {format_size(frame_bytes)}, over the limit of 2 GiB;"
            " lower --size"
        )
    if average or output in ("mean", "max"):
        reduction: Any = "max" if output == "max" else "mean"
        return replace(spec, reduction=reduction, group=average or spec.group)
    return spec


def _scaled(spec: Spec, scaling: str, rate_hz: float | None) -> Spec:
    if scaling == "raw":
        return spec
    if spec.inverse:
        raise InputError("--scaling describes a spectrum; leave it out, or leave out --inverse")
    window = np.ones(1) if spec.window is None else taper(spec.window, spec.size)
    if scaling == "spectrum":
        total = float(spec.size * window.mean()) ** 2
    elif rate_hz is None:
        raise InputError("--scaling density needs the sample rate; pass --rate")
    else:
        total = rate_hz * spec.size * float(np.square(window).mean())
    if not total > 0:
        raise InputError(f"the window is zero at --size {spec.size}; choose another")
    return replace(spec, scale=1 / total, doubled=not spec.two_sided)


def _span(
    options: FftOptions, name: str, layout: Layout, samples: int | None
) -> tuple[int, int | None]:
    first = 0 if options["start"] is None else given.samples_of("start", options["start"], layout)
    if first < 0:
        if samples is None:
            raise InputError(f"{name} is a stream, whose end is unknown; count --start from 0")
        first += samples
    if samples is not None and not 0 <= first < samples:
        raise InputError(f"--start {options['start']} lies outside the {samples} samples of {name}")
    left = None if samples is None else samples - first
    if options["duration"] is None:
        return first, left
    if (duration := given.samples_of("duration", options["duration"], layout)) <= 0:
        raise InputError(f"--duration {options['duration']} holds no sample; give a longer one")
    return first, min(duration, left or duration)
