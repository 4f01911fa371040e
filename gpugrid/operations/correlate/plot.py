"""A correlation of any length as a PNG: its peaks, its best scores, or all of them."""

import io
import os
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.output_file import OutputFile
from gpugrid.errors import printable
from gpugrid.operations.common.targets import Target
from gpugrid.operations.correlate.plan import SweepPlan

_COLUMNS, _MOST_BANDS = 1024, 256


class ScorePicture(Target):
    """Keeps the best score in each cell of some templates by some offsets, in constant memory."""

    def __init__(self, plan: SweepPlan, file: OutputFile) -> None:
        self._plan, self._file = plan, file
        self.width = max(1, -(-(plan.offsets or 0) // _COLUMNS))  # of a column, in offsets
        self.cells = np.full((min(plan.templates, _MOST_BANDS), _COLUMNS), np.nan)
        self._best: NDArray[Any] = np.empty(0, plan.record_dtype)

    def add(self, block: NDArray[Any], first_row: int, first_channel: int = 0) -> None:
        """Take records, or a block of all scores."""
        if self._plan.output == "max":
            self._best = block
        elif self._plan.output == "peaks":
            offsets = block["offset"] - self._plan.first_sample
            self._keep(block["template"], offsets, self._judged(block["score"]))
        elif block.size:
            offsets = first_row + np.arange(block.shape[1])
            self._make_room(offsets[-1])
            starts = np.unique(offsets // self.width, return_index=True)[1]
            tops = np.fmax.reduceat(self._judged(block[..., 0]), starts, axis=1)
            self._keep(first_channel + np.arange(len(block))[:, None], offsets[starts], tops)

    def _judged(self, scores: Any) -> Any:
        return abs(scores) if scores.dtype.kind == "c" else self._plan.scoring.judged(scores)

    def _keep(self, templates: Any, offsets: Any, scores: Any) -> None:
        self._make_room(offsets.max(initial=0))
        bands = templates * len(self.cells) // self._plan.templates
        np.fmax.at(self.cells, (bands, offsets // self.width), scores)

    def _make_room(self, offset: int) -> None:
        while offset >= self.width * _COLUMNS:  # a stream has grown
            merged = np.fmax(self.cells[:, ::2], self.cells[:, 1::2])
            self.cells, self.width = np.hstack([merged, merged * np.nan]), 2 * self.width

    def finish(self) -> None:
        import matplotlib.style  # late: it is slow to load
        from matplotlib.figure import Figure

        image, caption = io.BytesIO(), self._caption()
        # The user's matplotlibrc could resize the figure, or hand the title to TeX.
        with matplotlib.style.context("default"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = Figure(figsize=(13, 7), dpi=100, layout="constrained")
            self._draw(figure.subplots())
            figure.suptitle(printable(os.path.basename(self._plan.name))[-110:], parse_math=False)
            figure.supxlabel(caption, fontsize=9)
            figure.savefig(image, format="png", metadata={"Description": caption})
        self._file.write(image.getvalue())

    def _draw(self, axes: Any) -> None:
        plan, rate_hz = self._plan, self._plan.layout.rate_hz
        label = "Score (magnitude)" if plan.scoring.is_complex or plan.scoring.absolute else "Score"
        if plan.output == "max":
            axes.plot(self._best["template"], self._judged(self._best["score"]), ".")
            axes.set(xlabel="Template", ylabel=label)
            axes.locator_params("x", integer=True, min_n_ticks=1)
            return
        bands, columns = np.nonzero(~np.isnan(self.cells))
        used = -(-plan.offsets // self.width) if plan.offsets else columns.max(initial=0) + 1
        edges = (plan.first_sample + np.arange(used + 1) * self.width) / (rate_hz or 1)
        axes.set(xlabel="Time (s)" if rate_hz else "Offset", ylabel=label, xlim=edges[[0, -1]])
        middles = (edges[:-1] + edges[1:]) / 2
        if plan.output == "peaks":
            templates = bands * plan.templates // len(self.cells)
            colours = (
                {"c": templates, "vmin": 0, "vmax": plan.templates - 1}
                if len(self.cells) > 1
                else {}
            )
            dots = axes.scatter(middles[columns], self.cells[bands, columns], 20, **colours)
            if colours:
                axes.figure.colorbar(dots, label="Template").ax.locator_params("y", integer=True)
        elif plan.templates == 1:
            axes.plot(middles, self.cells[0, :used], linewidth=1)
        else:
            extent = edges[0], edges[-1], plan.templates - 0.5, -0.5
            drawn = axes.imshow(
                self.cells[:, :used], aspect="auto", interpolation="nearest", extent=extent
            )
            axes.set(ylabel="Template")
            axes.locator_params("y", integer=True)
            axes.figure.colorbar(drawn, label=label)

    def _caption(self) -> str:
        plan = self._plan
        lengths = " to ".join(map(str, sorted({plan.shortest, plan.longest})))
        parts = [f"{plan.templates} × {lengths} samples", f"normalize {plan.scoring.normalize}"]
        if plan.output == "peaks":
            gap = "a template's length" if plan.min_gap is None else plan.min_gap
            parts += [f"threshold {plan.threshold:g}", f"gap {gap}"]
        return ", ".join(parts)
