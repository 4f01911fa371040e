"""What `gpugrid doctor` reports."""

from msgspec import Struct


class Finding(Struct, frozen=True):
    """One line of `gpugrid doctor`."""

    name: str
    ok: bool
    detail: str  # for a failure, with its fix
