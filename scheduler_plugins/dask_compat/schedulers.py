"""Dask's scheduler, with control over its HTTP port."""

import warnings
from typing import Any

from distributed import Scheduler

from gpugrid.connect import is_loopback, parse_address
from gpugrid.connect.security import GridSecurity


class HeadScheduler(Scheduler):
    """Serves HTTP only if given an address, and off loopback only to the grid's members."""

    def start_http_server(self, routes: Any, dashboard_address: Any, *_: Any, **__: Any) -> None:
        if not dashboard_address:
            return
        tls = None
        if not is_loopback(parse_address(dashboard_address).host):
            assert isinstance(self.security, GridSecurity)
            tls = self.security.credential.server
        with warnings.catch_warnings(action="ignore"):  # the log gives the port that it got
            super().start_http_server(routes, dashboard_address, 0, tls)  # type: ignore[no-untyped-call]
