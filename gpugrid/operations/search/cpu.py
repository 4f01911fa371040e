"""Search on the CPU: NumPy for values, Hyperscan for patterns."""

import bisect
import contextlib
import functools
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugrid.data.buffers import Bytes
from gpugrid.operations.search.query import (
    CASELESS,
    EXACT,
    Candidates,
    Keys,
    Pattern,
    Patterns,
    Term,
    Values,
)
from gpugrid.pipeline.lane import Lane
from gpugrid.units import MIB

# Hyperscan refuses long patterns, so it looks for this much of each and we check the rest.
_LITERAL_STRETCH, _MASKED_STRETCH = 1024, 32
# NumPy compares about this many bytes in the time that Hyperscan takes to report one hit.
_BYTES_PER_REPORT = 2000
_DENSE_CANDIDATES = MIB // 2  # at a time, since each takes some 30 bytes of temporaries


def _select(candidates: Candidates, wanted: NDArray[np.bool]) -> NDArray[np.uint32]:
    if isinstance(candidates, range):
        step = min(candidates.step, candidates.stop)
        return np.flatnonzero(wanted).astype(np.uint32) * step + np.uint32(candidates.start)
    return candidates[wanted]


def _index(candidates: Candidates) -> Any:
    if isinstance(candidates, range):
        return slice(candidates.start, candidates.stop, candidates.step)
    return candidates


class ValueScanner:
    """Tests values with NumPy."""

    largest_chunk_bytes = 4 * MIB

    def __init__(self, query: Values) -> None:
        self._stored = np.dtype(query.stored)
        self._condition = query.condition

    def scan(
        self, lane: Lane, data: Bytes, candidates: Candidates, most: int
    ) -> tuple[int, Callable[[Keys], None]]:
        stored = self._stored
        at_every_byte = np.ndarray(data.size - stored.itemsize + 1, stored, data, strides=1)
        values = np.require(at_every_byte[_index(candidates)], stored.newbyteorder("="), ["C", "A"])
        with np.errstate(all="ignore"):
            wanted = np.broadcast_to(_evaluate(self._condition, values), values.shape)

        def fill(keys: Keys) -> None:
            keys[:] = _select(candidates, wanted)[: keys.size]

        return int(np.count_nonzero(wanted)), fill


def _evaluate(term: Term, values: NDArray[Any]) -> Any:
    if term.name == "v":
        return values
    if term.name == "constant":
        return term.number
    operands = [_evaluate(argument, values) for argument in term.arguments]
    if term.name == "remainder" and "int" in term.dtype and term.arguments[1].name == "constant":
        dividend, divisor = operands
        if divisor > 0:  # NumPy vectorises division by a constant, but not the remainder
            return dividend - dividend // divisor * divisor
    return getattr(np, term.name)(*operands)


class _Ascending:
    """`in` for a sorted array."""

    def __init__(self, numbers: NDArray[np.uint32]) -> None:
        self._numbers = numbers.data

    def __contains__(self, number: int) -> bool:
        index = bisect.bisect_left(self._numbers, number)
        return index < len(self._numbers) and self._numbers[index] == number


class _Lowest:
    """Counts hits that come in any order, and keeps the lowest `most` in bounded memory."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.dropped = 0
        self.keys = array("Q")

    def __len__(self) -> int:
        return self.dropped + len(self.keys)

    def trim(self) -> None:
        if len(self.keys) > 2 * self.most + MIB:
            self.dropped += len(self.keys) - self.most
            self.keys = array("Q", self.lowest(self.most).tobytes())

    def lowest(self, count: int) -> NDArray[np.uint64]:
        return np.sort(np.frombuffer(self.keys, np.uint64), kind="stable")[:count]


class PatternScanner:
    """Finds patterns with Hyperscan, or with NumPy where hits are dense."""

    largest_chunk_bytes = 4 * MIB

    def __init__(self, query: Patterns) -> None:
        import hyperscan

        self._hyperscan = hyperscan
        self._query = query
        self._patterns = list(query)
        self._shift = 32 if len(query) > 1 else 0
        expressions, caseless, self._stretch_ends = zip(*map(_stretch, query), strict=True)
        self._database = hyperscan.Database()
        self._database.compile(
            expressions=expressions,
            ids=list(range(len(query))),
            flags=[hyperscan.HS_FLAG_CASELESS * flag for flag in caseless],
        )

    def scan(
        self, lane: Lane, data: Bytes, candidates: Candidates, most: int
    ) -> tuple[int, Callable[[Keys], None]]:
        hits = _Lowest(most)
        if not self._sparse(lane, data, candidates, hits):
            hits = _Lowest(most)
            for start in range(0, len(candidates), _DENSE_CANDIDATES):
                self._dense(data, candidates[start : start + _DENSE_CANDIDATES], hits)
        return len(hits), lambda keys: np.copyto(keys, hits.lowest(keys.size))

    def _sparse(self, lane: Lane, data: Bytes, candidates: Candidates, hits: _Lowest) -> bool:
        """Scan with Hyperscan. Gives up, returning False, where NumPy would be faster."""
        allowed = candidates if isinstance(candidates, range) else _Ascending(candidates)
        reports_left = 16 + len(self._query.values) * (4 + len(candidates) // _BYTES_PER_REPORT)

        def report(number: int, _start: int, end: int, *_: object) -> bool:
            nonlocal reports_left
            reports_left -= 1
            pattern, reach = self._patterns[number], self._stretch_ends[number]
            at = end - reach
            if at in allowed and (reach == len(pattern.values) or _matches(pattern, data[at:])):
                hits.keys.append(at << self._shift | number)
                hits.trim()
            return reports_left < 0

        scratch = lane.kept(self, lambda: self._hyperscan.Scratch(self._database))
        with contextlib.suppress(self._hyperscan.ScanTerminated):
            self._database.scan(data.data, report, scratch=scratch)  # type: ignore[type-var]
        return reports_left >= 0

    def _dense(self, data: Bytes, candidates: Candidates, hits: _Lowest) -> None:
        for number, pattern in enumerate(self._patterns):
            stop = data.size - len(pattern.values) + 1
            if isinstance(candidates, range):
                fitting: Candidates = range(
                    candidates[0], min(candidates.stop, stop), candidates.step
                )
            else:
                fitting = candidates[candidates < max(stop, 0)]
            wanted = np.ones(len(fitting), bool)
            for i, (value, mask) in enumerate(zip(*pattern, strict=True)):
                if not wanted.any():
                    break
                wanted &= data[i:][_index(fitting)] & mask == value
            if not hits.most:
                hits.dropped += int(np.count_nonzero(wanted))
            elif wanted.any():
                positions = _select(fitting, wanted).astype(np.uint64)
                hits.keys.frombytes((positions << self._shift | number).tobytes())
                hits.trim()


def _matches(pattern: Pattern, data: Bytes) -> bool:
    masks = np.frombuffer(pattern.masks, np.uint8)
    return data.size >= masks.size and (data[: masks.size] & masks).tobytes() == pattern.values


def _stretch(pattern: Pattern) -> tuple[bytes, bool, int]:
    """A regular expression for the pattern's front, whether it ignores case, and where it ends."""
    values, masks = pattern
    pairs = set(zip(values, masks, strict=True))
    caseless = CASELESS in masks and all(
        mask == (CASELESS if bytes([value]).isalpha() else EXACT) for value, mask in pairs
    )
    if caseless or masks.count(EXACT) == len(masks):
        literal = values[:_LITERAL_STRETCH]
        return b"\\x" + literal.hex(" ").encode().replace(b" ", b"\\x"), caseless, len(literal)
    start = len(masks) - len(masks.lstrip(b"\0"))
    stop = min(start + _MASKED_STRETCH, len(masks))
    return b"".join(map(_byte_class, values[start:stop], masks[start:stop])), False, stop


@functools.cache
def _byte_class(value: int, mask: int) -> bytes:
    if not mask:
        return rb"[\x00-\xff]"
    return b"[%s]" % b"".join(b"\\x%02x" % byte for byte in range(256) if byte & mask == value)
