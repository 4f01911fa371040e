"""Settings for certificates and for the scheduler's own services."""

from dataclasses import dataclass
from pathlib import Path

from gpugrid.config.schema import path, setting


@dataclass(frozen=True)
class Tls:
    ca: Path | None = setting(None, path)
    cert: Path | None = setting(None, path)
    key: Path | None = setting(None, path)


@dataclass(frozen=True)
class Head:
    pass
