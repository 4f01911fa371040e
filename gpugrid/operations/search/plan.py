"""A search's options, checked before any grid starts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpugrid.errors import InputError
from gpugrid.operations.search.options import SearchOptions
from gpugrid.operations.search.patterns import LabelledQuery, pattern_query, value_query
from gpugrid.operations.search.query import Values
from gpugrid.operations.sizing import chunk_bytes_of
from gpugrid.options import whole
from gpugrid.pipeline.engine import MAX_LANES, usable_cores

_GPU_START_S = 1.0  # importing CuPy, making a context and loading a kernel
_PIPE_BYTES_PER_S = 2e9


@dataclass(frozen=True)
class SearchPlan:
    """A search as plain data."""

    wanted: LabelledQuery
    align: int
    count_only: bool
    max_count: int | None
    chunk_bytes: int | None  # None: each worker chooses

    def is_sooner_on_cpu(self, size_bytes: int | None) -> bool:
        """Whether this machine's CPU would be done before its GPU, which must start first."""
        query = self.wanted.query
        # Bytes a second on one core, reading included.
        if isinstance(query, Values):
            rate = 1e9 * min(self.align, 4) / (1 + query.condition.size)
        else:
            rate = 3e9 if len(query) == 1 else 1e9 if len(query) <= 10_000 else 2e8
        seconds = _GPU_START_S - 7e-5 * len(query)  # less Hyperscan's time to compile
        rate *= math.pow(min(usable_cores(), MAX_LANES), 0.4)  # the lanes share the GIL
        if size_bytes is None:
            return seconds > 0 and rate >= _PIPE_BYTES_PER_S
        return size_bytes < seconds * rate


def make_plan(input: Any, pattern: Any, options: SearchOptions) -> SearchPlan:
    wanted, align, most = _query(input, pattern, options), options["align"], options["max_count"]
    is_aligned = isinstance(wanted.query, Values) and options["within"] is None
    return SearchPlan(
        wanted,
        align=(wanted.query.shortest if is_aligned else 1)
        if align is None
        else whole("align", align),
        count_only=options["count"],
        max_count=None if most is None else whole("max-count", most, 0),
        chunk_bytes=chunk_bytes_of(options["chunk"]),
    )


def _query(input: Any, pattern: Any, options: SearchOptions) -> LabelledQuery:
    encoding = options["encoding"]
    if options["hex"] is not None:
        if pattern is not None:
            raise InputError("both a pattern and hex= are given; pass one")
        pattern, encoding = options["hex"], "hex"
    if (pattern is None) == (options["where"] is None):
        raise InputError("say what to find with one of a pattern, hex= and where=")
    if options["where"] is not None:
        if options["ignore_case"] or options["encoding"] != "utf-8":
            raise InputError("--ignore-case and --encoding apply to text; leave them out")
        type = getattr(input, "dtype", None) if options["type"] is None else options["type"]
        if type is None:
            raise InputError("--where needs the values' type; pass --type, such as i32")
        return value_query(type, options["where"])
    if options["type"] is not None:
        raise InputError("--type goes with --where; leave it out to search for a pattern")
    is_list = isinstance(pattern, Iterable) and not isinstance(
        pattern, str | bytes | bytearray | memoryview
    )
    given: Any = pattern if is_list else [pattern]
    return pattern_query(
        given, encoding=encoding, ignore_case=options["ignore_case"], labelled=is_list
    )
