"""Recordings that are stored in files."""

from collections.abc import Iterable, Sequence

from gpugrid.data.buffers import Source
from gpugrid.data.files import FileSource
from gpugrid.readers.recording import Layout, Recording


def recording_of(
    layout: Layout, source: Source, files: Sequence[FileSource], warnings: Iterable[str] = ()
) -> Recording:
    """The recording made of `files`, the first of which holds the samples."""
    name = files[0].name
    return Recording(
        name,
        layout,
        source,
        tuple(file.path for file in files),
        "".join(file.fingerprint for file in files),
        tuple(f"{name}: {warning}" for warning in warnings),
    )
