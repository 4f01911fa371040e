"""The report as a picture."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpugrid.data.output_file import OutputFile
from gpugrid.errors import InputError, printable
from gpugrid.scheduler_plugins.status.wording import COLOURS

Rows = Sequence[Mapping[str, Any]]

_MAX_BARS = 40
_LOST = "#c0392b"


def draw(summary: Mapping[str, Rows], file: Path, force: bool) -> None:
    if (kind := file.suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise InputError(f"{file}: cannot draw that; name a .png, .svg or .pdf file")
    machines = sorted(summary["machines"], key=lambda row: -row["idle_s"])[:_MAX_BARS]
    users = sorted(summary["users"], key=lambda row: -row["harvested_s"])[:_MAX_BARS]
    heights = [len(machines) + 3, len(users) + 3]
    figure = Figure(figsize=(12, 1.6 + 0.3 * sum(heights)), layout="constrained")
    (use, spans), (work, evictions) = figure.subplots(
        2, 2, height_ratios=[heights[0], max(heights)]
    )
    for axes, rows, title in (
        (use, machines, "Time by machine"),
        (work, users, "Time harvested, by user"),
    ):
        # As in the table, harvested time includes what was lost.
        lost = [min(row["wasted_s"], row["harvested_s"]) for row in rows]
        kept = [row["harvested_s"] - seconds for row, seconds in zip(rows, lost, strict=True)]
        parts = {"harvested, kept": (COLOURS["working"], kept), "harvested, lost": (_LOST, lost)}
        if rows is machines:
            parts["idle"] = COLOURS["idle"], [max(r["idle_s"] - r["harvested_s"], 0) for r in rows]
            parts["busy"] = COLOURS["busy"], [r["busy_s"] for r in rows]
        _bars(axes, rows, title, parts)
    _bars(spans, machines, "Idle spans", _up_to(machines, "span", "longest"))
    _bars(evictions, machines, "Eviction latency", _up_to(machines, "latency", "p95"))
    with warnings.catch_warnings(action="ignore"):  # about glyphs that the font lacks
        figure.savefig(picture := io.BytesIO(), format=kind)
    with OutputFile(file, force) as output:
        output.write(picture.getvalue())
        output.commit()


def _up_to(rows: Rows, figure: str, top: str) -> dict[str, tuple[str, list[float]]]:
    medians = [row[f"{figure}_median_s"] or 0 for row in rows]
    rest = [(row[f"{figure}_{top}_s"] or 0) - m for row, m in zip(rows, medians, strict=True)]
    return {"median": ("#33658a", medians), top: ("#b9cfe0", rest)}


def _bars(axes: Axes, rows: Rows, title: str, parts: Mapping[str, tuple[str, list[float]]]) -> None:
    """Stacked bars of seconds, in the unit that suits the longest."""
    longest = np.sum([seconds for _, seconds in parts.values()], axis=0).max(initial=0)
    units = (("hours", 3600), ("minutes", 60), ("seconds", 1))
    unit, scale = next((pair for pair in units if longest >= 2 * pair[1]), ("milliseconds", 1e-3))
    places, left = np.arange(len(rows)), np.zeros(len(rows))
    for label, (colour, seconds) in parts.items():
        axes.barh(
            places, lengths := np.array(seconds) / scale, 0.7, left, color=colour, label=label
        )
        left = left + lengths
    axes.set_yticks(places, [printable(row["name"])[:30] for row in rows], parse_math=False)
    axes.set(xlabel=unit, xlim=(0, None), ylim=(max(len(rows), 1) - 0.4, -0.6))
    axes.set_title(title, loc="left", pad=22)
    above: dict[str, Any] = {
        "loc": "lower left",
        "bbox_to_anchor": (0, 1),
        "borderpad": 0,
        "handlelength": 1,
    }
    axes.legend(**above, ncols=4, columnspacing=1, frameon=False, fontsize="small")
