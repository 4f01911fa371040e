"""What an FFT job will do with one input: its frames, its result's shape, and its axes."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.errors import InputError
from gpugrid.operations.common.reading import channel_of, span_of
from gpugrid.operations.common.targets import RowShape
from gpugrid.operations.fft import options as given
from gpugrid.operations.fft.options import FftOptions
from gpugrid.operations.fft.spec import MAX_SIZE, Spec, WindowArray, taper
from gpugrid.operations.sizing import SMALL_CHUNK_BYTES, chunk_bytes_of
from gpugrid.options import choice, whole
from gpugrid.readers.formats import format_name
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

    @property
    def row_shape(self) -> RowShape:
        spec = self.spec
        kept = spec.channels > 1, not self.is_one_row, True
        return RowShape(spec.channels, self.rows, spec.bins, spec.dtype, kept)

    def check_length(self, samples: int) -> None:
        if self.frames_of(samples):
            return
        if samples >= self.spec.length:
            raise InputError(
                f"{self.name} has {self.spec.frames_in(samples, False)} frames, fewer than"
                f" --average {self.average}; lower it, or pass --tail pad"
            )
        spec = self.spec
        needed = f"a frame of {spec.frame}" if spec.frame else f"--size {spec.size}"
        raise InputError(
            f"{self.name} has {samples} samples, fewer than {needed}; lower it, or pass --tail pad"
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
        return self.layout.center_at(self.first_sample) or 0.0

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
            at for at in inside if spec.reduction and (at % row_samples or spec.length > spec.hop)
        ]
        effect = "an average mixes two tunings" if mixed else "the frequency axis fits only before"
        sample = (mixed or inside)[0] + self.first_sample
        return (
            f"{self.name} retunes at sample {sample}, so {effect};"
            " pick one capture with --start and --duration"
        )

    def settings(self) -> dict[str, Any]:
        """Everything that decides the result, as JSON data."""
        spec, window = self.spec, self.spec.window
        if isinstance(window, WindowArray):
            window = "array", hashlib.sha256(window.doubles).hexdigest()
        elif isinstance(window, tuple):
            window = tuple(x.item() if isinstance(x, np.generic) else x for x in window)
        return {
            "size": spec.size,
            "frame": spec.length,
            "detrend": spec.detrend,
            "real": spec.real_output,
            "hop": spec.hop,
            "window": list(window) if isinstance(window, tuple) else window,
            "output": self.output,
            "tail": "pad" if self.pad else "drop",
            "inverse": spec.inverse,
            "shift": spec.shift,
            "db": spec.db,
            "scaling": self.scaling,
            "average": self.average,
            "format": format_name(spec.format),
            "integers": "samples" if spec.format.is_scaled else "numbers",
            "axis": self.layout.time_axis,
            "channels": spec.stored_channels,
            "channel": spec.channel,
            "start": self.first_sample,
            "duration": self.samples,
            "rate_hz": self.layout.rate_hz,
            "center_hz": None if self.layout.center_hz is None else self.center_hz,
        }

    def caption(self) -> str:
        """The settings that a reader of a plot needs."""
        spec, rate_hz, window = self.spec, self.layout.rate_hz, self.spec.window
        name = ",".join(map(str, window)) if isinstance(window, tuple) else window or "no"
        rows = "all" if self.is_one_row else spec.group
        parts = [
            f"size {spec.size}",
            spec.frame and f"frame {spec.frame}",
            f"hop {spec.hop}",
            f"{'custom' if isinstance(name, WindowArray) else name} window",
            spec.detrend and "detrended",
            spec.reduction and f"{spec.reduction} of {rows} frames",
            f"{self.scaling} scaling",
            rate_hz and f"rate {rate_hz:.9g} Hz, {rate_hz / spec.size:.4g} Hz a bin",
            self.center_hz and f"centre {self.center_hz:.12g} Hz",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))

    def axes(self) -> dict[str, Any]:
        return {
            "frequencies_hz": self.frequencies_hz(),
            "start_s": self.seconds(self.first_sample),
            "row_s": None if self.is_one_row else self.seconds(self.spec.hop * (self.average or 1)),
            "settings": self.settings(),
        }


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
    first, span = span_of(options, name, layout, samples)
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
    if layout.row_length and first % spec.length:
        raise InputError(f"{name} is a list of frames; make --start a multiple of {spec.length}")
    if span is not None:
        plan.check_length(span)
    return plan


def _spec(
    size: int, options: FftOptions, name: str, layout: Layout, output: str, average: int | None
) -> Spec:
    size = whole("size", size, most=MAX_SIZE)
    if isinstance(options["detrend"], str) and options["detrend"] != "constant":
        raise InputError("detrend removes only the mean; give True or False")
    is_real = bool(options["real"])
    if is_real and (not options["inverse"] or options["shift"] or output != "complex"):
        raise InputError("--real needs --inverse, and gives neither power nor a --shift")
    points = size // 2 + 1 if is_real else size
    frame = points if options["frame"] is None else whole("frame", options["frame"], most=points)
    if frame < size and options["inverse"] and options["shift"]:
        raise InputError("a shifted spectrum cannot be padded; leave out --frame or --shift")
    hop = frame if options["hop"] is None else whole("hop", options["hop"])
    if (row := layout.row_length) is not None and (frame, hop) != (row, row):
        fit = f"--size {2 * row - 2}" if is_real else f"--size {row} (or --frame {row})"
        raise InputError(
            f"{name} is 2-D, so its rows of {row} are the frames; pass {fit} without --hop,"
            " or name the time axis of its channels with --axis"
        )
    spec = Spec(
        size=size,
        hop=hop,
        format=layout.format,
        stored_channels=layout.channels,
        channel=channel_of(options, layout),
        window=given.window_of(options, frame),
        inverse=bool(options["inverse"]),
        shift=bool(options["shift"]),
        power=output != "complex",
        db=bool(options["db"]),
        frame=frame if frame < size else None,
        detrend=bool(options["detrend"]),
        real_output=is_real,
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
    window = np.ones(1) if spec.window is None else taper(spec.window, spec.length)
    if scaling == "spectrum":
        total = float(spec.length * window.mean()) ** 2
    elif rate_hz is None:
        raise InputError("--scaling density needs the sample rate; pass --rate")
    else:
        total = rate_hz * spec.length * float(np.square(window).mean())
    if not total > 0:
        raise InputError(f"the window is zero at --size {spec.size}; choose another")
    return replace(spec, scale=1 / total, doubled=not spec.two_sided)
