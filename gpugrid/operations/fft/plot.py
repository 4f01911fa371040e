"""A spectrum or a waterfall of any length, as a PNG.

Each cell of the picture holds the maximum of the rows and bins that it covers, and is drawn at
least a pixel wide and high, so that neither a short burst nor a narrow line disappears.
"""

import math
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpugrid.errors import InputError, printable
from gpugrid.units import parse_rate

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_COLUMNS, _MAX_LINES, _MAX_PANELS = 1024, 300, 8
_SLAB_VALUES = 2**21  # bounds the temporary arrays, however large a block is
_RANGE_DB = 120.0
_DPI = 100
# In pixels.
_WIDTH, _HEIGHT, _SHARED_HEIGHT = 1100, 620, 310
_LEFT, _RIGHT, _TOP, _BOTTOM, _GAP = 100, 120, 50, 70, 34


@dataclass(frozen=True)
class PlotRanges:
    """The frequencies and levels to show, each as its low and high end. None is automatic."""

    frequencies_hz: tuple[float, float] | None = None
    levels_db: tuple[float, float] | None = None

    @classmethod
    def of(cls, frequencies: Any, levels: Any) -> "PlotRanges":
        """From pairs, or from text such as ``433M:434M`` and ``-90:-20``."""
        return cls(
            _range("--plot-frequencies", frequencies, "1k:4k"), _range("--plot-db", levels, "-90:0")
        )


def _range(name: str, value: Any, example: str) -> tuple[float, float] | None:
    if value is None:
        return None
    try:
        low, high = map(parse_rate, value.split(":") if isinstance(value, str) else value)
    except (ValueError, TypeError):
        low = high = 0
    if low >= high:
        raise InputError(f"{name} is {value!r}; give the low and the high end, like {example}")
    return low, high


class Picture:
    """Takes rows of power one block at a time, in constant memory.

    `frequencies_hz` ascend, or are in FFT order; without a rate they are in cycles per sample.
    `rows` is None for an endless stream. `unit` labels the levels, such as ``dB/Hz``.
    """

    def __init__(
        self,
        frequencies_hz: NDArray[np.float64],
        rows: int | None,
        row_seconds: float | None,
        start_seconds: float,
        channels: int,
        title: str,
        unit: str,
        has_rate: bool,
        ranges: PlotRanges = PlotRanges(),
        caption: str = "",
    ) -> None:
        self._row_seconds, self._start_seconds = row_seconds, start_seconds
        self._title, self._unit, self._has_rate = title, unit, has_rate
        self._channels, self._range_db, self._caption = channels, ranges.levels_db, caption
        self._bins = _bins_within(frequencies_hz, ranges.frequencies_hz)  # by frequency
        bins, shown_hz = len(self._bins), frequencies_hz[self._bins]
        self._column_starts = _even_starts(bins, _MAX_COLUMNS)
        self._panel_starts = _even_starts(channels, _MAX_PANELS)
        middles = (self._column_starts + np.append(self._column_starts[1:], bins)) // 2
        self._column_hz = shown_hz[middles]
        low, high = shown_hz[0], shown_hz[-1]
        half_bin = (high - low) / (bins - 1) / 2 if high > low else 0.5
        self._span_hz = float(low - half_bin), float(high + half_bin)
        self._rows_per_line = max(1, math.ceil((rows or 0) / _MAX_LINES))
        self._rows = 0
        shape = len(self._panel_starts), _MAX_LINES, len(self._column_starts)
        self._cells = np.full(shape, np.nan)

    def add(self, block: NDArray[np.floating[Any]]) -> None:
        """Take the next rows of linear power, shaped (channels, rows, bins)."""
        channels, rows, bins = block.shape
        while self._rows + rows > self._rows_per_line * _MAX_LINES:
            merged = np.fmax(self._cells[:, ::2], self._cells[:, 1::2])
            self._cells = np.concatenate([merged, np.full_like(merged, np.nan)], axis=1)
            self._rows_per_line *= 2
        while block.shape[1]:
            line, filled = divmod(self._rows, self._rows_per_line)
            depth = min(self._rows_per_line - filled, block.shape[1])
            lines = 1 if filled else block.shape[1] // depth
            lines = min(lines, max(1, _SLAB_VALUES // (channels * bins)))
            slab, block = block[:, : lines * depth], block[:, lines * depth :]
            pooled = np.fmax.reduce(slab.reshape(channels, lines, depth, bins), axis=2)
            pooled = np.take(pooled, self._bins, axis=2)
            pooled = np.fmax.reduceat(pooled, self._column_starts, axis=2)
            cells = self._cells[:, line : line + lines]
            np.fmax(cells, np.fmax.reduceat(pooled, self._panel_starts, axis=0), out=cells)
            self._rows += lines * depth

    def save(self, file: BinaryIO) -> None:
        import matplotlib.style

        notes = {"Description": self._caption}
        # The user's matplotlibrc could resize the figure, or hand the title to TeX.
        with matplotlib.style.context("default"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self._figure().savefig(file, format="png", dpi=_DPI, metadata=notes)

    def _figure(self) -> "Figure":
        from matplotlib.figure import Figure

        levels, floor_db, top_db = self._levels_db()
        panels = len(levels)
        panel_height = _HEIGHT if panels == 1 else _SHARED_HEIGHT
        inner_height = panels * (panel_height + _GAP) - _GAP
        width, height = _LEFT + _WIDTH + _RIGHT, _TOP + inner_height + _BOTTOM
        figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)

        def place(x: int, y: int, across: int, up: int) -> "Axes":
            return figure.add_axes((x / width, y / height, across / width, up / height))

        scale, frequency_unit = self._frequency_unit()
        span = self._span_hz[0] / scale, self._span_hz[1] / scale
        level_label = f"Power ({self._unit})"
        for index, panel in enumerate(levels):
            bottom = _BOTTOM + (panels - 1 - index) * (panel_height + _GAP)
            axes = place(_LEFT, bottom, _WIDTH, panel_height)
            for spine in axes.spines.values():
                spine.set_position(("outward", 2))  # or it would cover the outermost cells
            if self._rows <= 1:
                marker = "." if panel.size <= 64 else ""
                axes.plot(self._column_hz / scale, panel[0], linewidth=1, marker=marker)
                axes.set(xlim=span, ylim=self._range_db, ylabel=level_label)
                axes.grid(alpha=0.3)
            else:
                image = self._waterfall(axes, panel, span)
                image.set_clim(self._range_db or (floor_db, top_db))
            axes.ticklabel_format(useOffset=False, style="plain")
            axes.tick_params(labelbottom=index == panels - 1)
            if self._channels > 1:
                axes.set_title(self._panel_title(index), loc="left", fontsize=9)
        axes.set_xlabel(f"Frequency ({frequency_unit})")
        if self._rows > 1:
            bar = place(_LEFT + _WIDTH + 20, _BOTTOM, 20, inner_height)
            figure.colorbar(image, cax=bar, label=level_label)
        title = printable(self._title)
        title = title if len(title) <= 110 else f"…{title[-110:]}"
        figure.suptitle(title, y=1 - 12 / height, parse_math=False)
        figure.text(0.5, 8 / height, self._caption, ha="center", fontsize=9, parse_math=False)
        return figure

    def _waterfall(
        self, axes: "Axes", levels: NDArray[np.float64], span: tuple[float, float]
    ) -> Any:
        from matplotlib import colormaps

        start = self._start_seconds if self._row_seconds else 0.0
        end = start + self._rows * (self._row_seconds or 1.0)
        axes.set_ylabel("Time (s)" if self._row_seconds else "Row")
        colours = colormaps["viridis"].with_extremes(bad="grey")
        extent = (*span, end, start)
        return axes.imshow(levels, colours, aspect="auto", interpolation="nearest", extent=extent)

    def _levels_db(self) -> tuple[NDArray[np.float64], float, float]:
        """The filled cells in dB, all finite or NaN, and the range that shows them."""
        cells = self._cells[:, : max(1, math.ceil(self._rows / self._rows_per_line))]
        with np.errstate(divide="ignore", invalid="ignore"):
            levels = 10 * np.log10(cells)
        finite = levels[np.isfinite(levels)]
        if not finite.size:
            return np.clip(levels, -_RANGE_DB, 0), -_RANGE_DB, 0.0
        top, lowest = float(finite.max()), float(finite.min())
        silent = bool(np.isneginf(levels).any())
        floor = top - _RANGE_DB if silent else float(np.percentile(finite, 2))
        floor = min(max(floor, top - _RANGE_DB), top - 10)
        asked = self._range_db[0] if self._range_db and silent else floor
        return np.clip(levels, min(lowest, floor, asked), top), floor, top

    def _frequency_unit(self) -> tuple[float, str]:
        if not self._has_rate:
            return 1.0, "cycles per sample"
        highest = max(map(abs, self._span_hz))
        units = ((1e6, "MHz"), (1e3, "kHz"))
        return next((unit for unit in units if highest >= 2 * unit[0]), (1.0, "Hz"))

    def _panel_title(self, index: int) -> str:
        first, stop = np.append(self._panel_starts, self._channels)[index : index + 2]
        if stop == first + 1:
            return f"channel {first}"
        return f"channels {first} to {stop - 1}, maximum"


def _bins_within(frequencies: NDArray[Any], ends: tuple[float, float] | None) -> NDArray[np.intp]:
    bins = np.roll(np.arange(len(frequencies)), -int(np.argmin(frequencies)))
    if ends is None:
        return bins
    ascending = frequencies[bins]
    if not (inside := bins[(ascending >= ends[0]) & (ascending <= ends[1])]).size:
        raise InputError(
            f"--plot-frequencies holds no bin; they run from {ascending[0]:.9g} to"
            f" {ascending[-1]:.9g}"
        )
    return inside


def _even_starts(count: int, limit: int) -> NDArray[np.int64]:
    """Where each of at most `limit` nearly equal groups of `count` items starts."""
    groups = min(count, limit)
    return np.arange(groups, dtype=np.int64) * count // groups
