"""The pool page on Dask's dashboard."""

import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import distributed.http
import jinja2
from distributed import Scheduler
from tornado import web

from gpugrid.errors import InputError
from gpugrid.scheduler_plugins.dask_compat import patches
from gpugrid.scheduler_plugins.history.totals import StateSpan
from gpugrid.scheduler_plugins.history.writer import HistoryWriter
from gpugrid.scheduler_plugins.jobs.board import JobBoard
from gpugrid.scheduler_plugins.state import PoolState
from gpugrid.scheduler_plugins.status import views, wording
from gpugrid.units import parse_time

WIDTH = 1000
_WINDOWS = ("5min", "1h", "24h", "7d")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(
        [Path(__file__).parent, Path(distributed.http.__file__).parent / "templates"]
    ),
    autoescape=True,
)


def add_page(scheduler: Scheduler, pool: PoolState, board: JobBoard, writer: HistoryWriter) -> None:
    dashboard = patches.dashboard_menu(scheduler)
    menu = dashboard or {"pages": []}
    menu["pages"].insert(0, "pool")

    class Page(web.RequestHandler):
        async def get(self) -> None:
            window = self.get_argument("last", "1h")
            try:
                last_s = min(max(parse_time(window), 10), 366 * 86400)
            except InputError:
                raise web.HTTPError(400, reason="Write last= like 10min or 2h") from None
            status, now = (
                views.status(pool, board.jobs(unfinished=True), time.monotonic()),
                time.time(),
            )
            bars = timeline(await writer.spans(last_s), now - last_s, last_s)
            clock = "%H:%M:%S" if last_s <= 600 else "%H:%M" if last_s < 86400 else "%d %b %H:%M"
            page = _TEMPLATES.get_template("pool.html").render(
                menu,
                headline=wording.headline(status),
                columns=wording.COLUMNS,
                job_columns=wording.JOB_COLUMNS,
                jobs=[wording.job_cells(job) for job in status.jobs],
                colours=wording.COLOURS,
                rows=[(wording.cells(d), bars[d.worker]) for d in status.devices],
                ticks=[
                    time.strftime(clock, time.localtime(now - last_s * q / 4)) for q in range(5)
                ],
                windows=_WINDOWS,
                window=window,
                width=WIDTH,
            )
            self.write(page)

    routes: list[Any] = [("/pool", Page)]
    if not dashboard:
        routes.append(("/(?:status)?", web.RedirectHandler, {"url": "/pool", "permanent": False}))
    patches.add_routes(scheduler, routes)


def timeline(
    spans: Iterable[StateSpan], start: float, length_s: float
) -> dict[str, list[list[Any]]]:
    """For each device, at most WIDTH bars of [state, left, right]."""
    bars: dict[str, list[list[Any]]] = defaultdict(list)
    for span in spans:
        left, right = (round((at - start) / length_s * WIDTH) for at in (span.start, span.end))
        row = bars[span.device]
        if row and row[-1][0] == span.state and row[-1][2] == left:
            row[-1][2] = right
        elif right > left:
            row.append([span.state, left, right])
    return bars
