"""Puts a batch in order, from hints and from what earlier calls took."""

import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpugrid.operations.map.batch_runner import FunctionCall
from gpugrid.operations.map.timings import Timings
from gpugrid.operations.map.worker_cache import WorkerCache
from gpugrid.pipeline.ordering import Cost, best_order, fixed_order
from gpugrid.units import MIB

# With less to copy for each call, no order gains what the search for it costs.
_WORTH_PLANNING_BYTES = 8 * MIB


class Hint(NamedTuple):
    """What a user expects of one call."""

    kernel_s: float
    result_bytes: float | None = None


class Planner:
    """Chooses the order of one batch's calls, and learns from them."""

    def __init__(self, cache: WorkerCache, timings: Timings) -> None:
        self._cache, self._timings = cache, timings
        self.seconds = 0.0  # spent in choosing the order, and in learning for the next

    def order(
        self, calls: list[FunctionCall], hints: Sequence[Hint | None], name: str
    ) -> list[FunctionCall]:
        if name == "given" or len(calls) < 2:
            return calls
        began, link = time.perf_counter(), None
        sizes = [call.input_bytes for call in calls]
        if name == "auto":
            results = sum(hint.result_bytes or 0 for hint in hints if hint)
            results = results or len(calls) * self._timings.last_download_bytes
            is_small = sum(sizes) + results < len(calls) * _WORTH_PLANNING_BYTES
            if is_small or self._cache.engine.device.is_host:  # where nothing overlaps
                self.seconds = time.perf_counter() - began
                return calls
            with contextlib.suppress(MemoryError):
                link = self._cache.link(self._is_pinned(calls))  # measured once
            name, began = "organ-pipe", time.perf_counter()
        costs = self._costs(calls, sizes, hints)
        if link and costs:
            order = best_order(costs, link)
        else:
            order = fixed_order(name, [up + down for up, _, down in costs] if costs else sizes)
        self.seconds = time.perf_counter() - began
        return [calls[position] for position in order]

    def learn(self, calls: list[FunctionCall]) -> None:
        began = time.perf_counter()
        for call in calls:
            if call.result:
                cost = Cost(call.input_bytes, call.kernel_s, call.result_bytes)
                self._timings.learn(call.likeness, cost)
        self.seconds += time.perf_counter() - began

    def _costs(
        self, calls: list[FunctionCall], sizes: list[int], hints: Sequence[Hint | None]
    ) -> list[Cost] | None:
        costs = self._timings.predict([call.likeness for call in calls], sizes)
        if not any(hints):
            return costs
        costs = costs or [Cost(size, 0.0, size) for size in sizes]
        return [
            Cost(up, hint.kernel_s, down if hint.result_bytes is None else hint.result_bytes)
            if hint
            else Cost(up, kernel_s, down)
            for hint, (up, kernel_s, down) in zip(hints, costs, strict=True)
        ]

    def _is_pinned(self, calls: list[FunctionCall]) -> bool:
        arrays = max(calls, key=lambda call: call.input_bytes).input.arrays
        if not (largest := max(arrays, key=lambda array: array.nbytes, default=None)):
            return False
        view = largest.source.view(largest.start, largest.nbytes)
        return view is not None and self._cache.engine.device.is_pinned(view)
