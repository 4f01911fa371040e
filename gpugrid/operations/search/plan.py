"""A search's options, checked before any grid starts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from gpugrid.data.buffers import Source
from gpugrid.errors import InputError, suggestion
from gpugrid.operations.fft.options import chunk_bytes_of, whole
from gpugrid.operations.search.inputs import Stored, Stream, open_haystack
from gpugrid.operations.search.patterns import Needles, pattern_needles, value_needles
from gpugrid.operations.search.query import Values
from gpugrid.operations.search.within import Earlier
from gpugrid.pipeline.engine import MAX_LANES, usable_cores

_GPU_START_S = 1.0  # importing CuPy, making a context and loading a kernel
_PIPE_BYTES_PER_S = 2e9


@dataclass(frozen=True)
class SearchOptions:
    pattern: str | bytes | Iterable[str | bytes] | None = None
    type: Any = None
    where: str | None = None
    encoding: str = "utf-8"
    ignore_case: bool = False
    align: int | None = None
    within: Any = None
    count: bool = False
    max_count: int | None = None
    pid: int | None = None
    chunk: int | str = "auto"


@dataclass(frozen=True)
class Plan:
    haystack: Stored | Stream
    needles: Needles
    align: int
    earlier: Earlier | None
    count_only: bool
    max_count: int | None
    chunk_bytes: int | None  # None: each worker chooses

    @property
    def source(self) -> Source | None:
        """None for a stream."""
        return self.haystack.whole.source if isinstance(self.haystack, Stored) else None

    @property
    def is_sooner_on_cpu(self) -> bool:
        """Whether this machine's CPU would be done before its GPU, which must start first."""
        query = self.needles.query
        # Bytes a second on one core, reading included.
        if isinstance(query, Values):
            rate = 1e9 * min(self.align, 4) / (1 + query.condition.size)
        else:
            rate = 3e9 if len(query) == 1 else 1e9 if len(query) <= 10_000 else 2e8
        seconds = _GPU_START_S - 7e-5 * len(query)  # less Hyperscan's time to compile
        rate *= math.pow(min(usable_cores(), MAX_LANES), 0.4)  # the lanes share the GIL
        if self.haystack.size is None:
            return seconds > 0 and rate >= _PIPE_BYTES_PER_S
        return self.haystack.size < seconds * rate


def options_of(pattern: Any, keywords: dict[str, Any]) -> SearchOptions:
    """The options that `Grid.search` was called with."""
    known = ["hex", *SearchOptions.__dataclass_fields__]
    if unknown := [name for name in keywords if name not in known]:
        raise InputError(f"unknown option {unknown[0]!r}; {suggestion(unknown[0], known)}")
    if (digits := keywords.pop("hex", None)) is None:
        return SearchOptions(pattern, **keywords)
    if pattern is not None:
        raise InputError("both a pattern and hex= are given; pass one")
    return replace(SearchOptions(digits, **keywords), encoding="hex")


def make_plan(input: Any, options: SearchOptions) -> Plan:
    needles = _needles(input, options)
    query = needles.query
    earlier = None if options.within is None else Earlier(options.within)
    natural = query.shortest if isinstance(query, Values) and not earlier else 1
    align = natural if options.align is None else whole("align", options.align)
    max_count = None if options.max_count is None else whole("max-count", options.max_count, 0)
    chunk_bytes = chunk_bytes_of(options.chunk)
    pid = None if options.pid is None else whole("pid", options.pid)
    haystack = open_haystack(input, pid)
    return Plan(haystack, needles, align, earlier, options.count, max_count, chunk_bytes)


def _needles(input: Any, options: SearchOptions) -> Needles:
    pattern = options.pattern
    if (pattern is None) == (options.where is None):
        raise InputError("say what to find with one of a pattern, hex= and where=")
    if options.where is not None:
        if options.ignore_case or options.encoding != "utf-8":
            raise InputError("--ignore-case and --encoding apply to text; leave them out")
        type = getattr(input, "dtype", None) if options.type is None else options.type
        if type is None:
            raise InputError("--where needs the values' type; pass --type, such as i32")
        return value_needles(type, options.where)
    if options.type is not None:
        raise InputError("--type goes with --where; leave it out to search for a pattern")
    is_list = isinstance(pattern, Iterable) and not isinstance(
        pattern, str | bytes | bytearray | memoryview
    )
    given: Any = pattern if is_list else [pattern]
    return pattern_needles(
        given, encoding=options.encoding, ignore_case=options.ignore_case, labelled=is_list
    )
