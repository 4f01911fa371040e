"""Dask's scheduler, with control over its HTTP port."""

import os
import sys
import tempfile
import warnings
from typing import Any, Self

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

    @classmethod
    def in_process(cls) -> Self:
        """One with no port, that leaves no folder on the disk or in `sys.path`."""
        with tempfile.TemporaryDirectory() as scratch:
            scheduler = cls(protocol="inproc", local_directory=scratch, needs_workdir=False)
            sys.path[:] = [entry for entry in sys.path if not entry.startswith(scratch + os.sep)]
        return scheduler
