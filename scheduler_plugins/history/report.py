"""What the history says about each machine and each user."""

import csv
import io
import math
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from gpugrid.errors import printable
from gpugrid.scheduler_plugins.history import database
from gpugrid.scheduler_plugins.history.totals import StateSpan

Row = dict[str, Any]

_WORK = ("tasks", "bytes", "harvested_s", "wasted_s", "lost_tasks")
_SUM_WORK = """SELECT {0}, sum(tasks), sum(bytes), sum(seconds), sum(wasted_s), sum(lost)
    FROM work WHERE until > ? GROUP BY {0} ORDER BY {0}"""


def summarise(db: sqlite3.Connection, since: float) -> dict[str, list[Row]]:
    spans: dict[str, list[StateSpan]] = defaultdict(list)
    for span in database.spans(db, since):
        spans[span.device].append(span)
    latencies: dict[str, list[float | None]] = defaultdict(list)
    for device, latency in db.execute(
        "SELECT device, latency_s FROM evictions WHERE at > ?", [since]
    ):
        latencies[device].append(latency)
    by_device, by_user = (
        {name: dict(zip(_WORK, sums, strict=True)) for name, *sums in db.execute(query, [since])}
        for query in (_SUM_WORK.format("device"), _SUM_WORK.format("user"))
    )
    machines = [
        _machine(name, spans[name], latencies[name]) | by_device.get(name, dict.fromkeys(_WORK, 0))
        for name in sorted({*spans, *latencies, *by_device})
    ]
    for row in machines:
        # States are sampled once a second, and work is timed exactly.
        row["harvested_share"] = (
            min(row["harvested_s"] / row["idle_s"], 1) if row["idle_s"] else None
        )
    return {"machines": machines, "users": [{"name": name} | row for name, row in by_user.items()]}


def idle_spans(spans: Iterable[StateSpan]) -> list[float]:
    """The lengths of one device's unbroken stretches of being lent, at work or not."""
    lengths: list[float] = []
    reach = None
    for span in spans:
        if span.state in ("idle", "working"):
            if span.start != reach:
                lengths.append(0.0)
            lengths[-1] += span.end - span.start
            reach = span.end
    return lengths


def to_csv(summary: dict[str, list[Row]]) -> str:
    rows = [
        {"scope": scope[:-1]} | row | {"name": _as_text(row["name"])}
        for scope in ("machines", "users")
        for row in summary[scope]
    ]
    columns = ["scope", *_machine("", [], []), *_WORK, "harvested_share"]
    writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        {key: round(cell, 6) if isinstance(cell, float) else cell for key, cell in row.items()}
        for row in rows
    )
    return text.getvalue()


def _machine(name: str, spans: list[StateSpan], latencies: list[float | None]) -> Row:
    lengths = sorted(idle_spans(spans))
    measured = sorted(latency for latency in latencies if latency is not None)
    return {
        "name": name,
        "busy_s": sum(span.end - span.start for span in spans if span.state == "busy"),
        "idle_s": sum(lengths),
        "idle_spans": len(lengths),
        "span_median_s": _quantile(lengths, 0.5),
        "span_longest_s": _quantile(lengths, 1),
        "evictions": len(latencies),
        "latency_median_s": _quantile(measured, 0.5),
        "latency_p95_s": _quantile(measured, 0.95),
    }


def _quantile(ascending: Sequence[float], share: float) -> float | None:
    return ascending[math.ceil(share * len(ascending)) - 1] if ascending else None


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + printable(name)
