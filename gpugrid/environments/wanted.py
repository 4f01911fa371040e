"""What a submitter has said about the packages of its functions."""

import os
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from gpugrid.config import Settings
from gpugrid.data.blobs import Blob
from gpugrid.errors import InputError


def package_names(packages: Iterable[str] | str | None) -> tuple[str, ...]:
    if packages is None or isinstance(packages, str):
        return (packages,) if packages else ()
    names = tuple(packages) if isinstance(packages, Iterable) else (packages,)
    if not all(isinstance(each, str | os.PathLike) for each in names):
        raise InputError('packages is a list of requirements; write it like ["simpy==4.1"]')
    return tuple(map(os.fspath, names))


class WantedPackages:
    """Resolves them when a function first needs them, and gives all later jobs the same."""

    def __init__(
        self,
        settings: Settings,
        packages: Iterable[str] | str | None = None,
        environment: str | os.PathLike[str] = "auto",
        script: str | None = None,  # by default, the one that this process runs
    ) -> None:
        self.names, self.environment = package_names(packages), os.fspath(environment)
        self._script = script or getattr(sys.modules.get("__main__"), "__file__", None)
        self._index, self.is_local = settings.index, settings.scheduler in (None, "local")

    @cached_property
    def recipe(self) -> Blob | None:
        from gpugrid.environments import resolve, sources  # late: they are slow to load

        folder, script = Path.cwd(), Path(self._script) if self._script else None
        listed = sources.find(self.environment, folder, script)
        is_implied = self.environment == "auto" and not self.names
        packed = resolve.for_functions(
            listed, self.names, folder, self._index, is_implied=is_implied, is_local=self.is_local
        )
        return Blob.of(packed) if packed else None
