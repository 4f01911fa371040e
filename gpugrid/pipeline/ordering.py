"""The order in which tasks enter the pipeline: upload, kernel, download, one at a time each.

The model is a flow shop of three stages, in which the two directions of the link slow each
other while both are in use.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

ORDERS = ("auto", "organ-pipe", "ascending", "descending", "given")

# The search may take this part of the predicted run time. It counts steps, not time, so that
# the same costs give the same order.
_SEARCH_SHARE = 0.006
_LONG = 16  # with more tasks, moving one gains little, and the search takes half as much
_STEP_S = 1e-6  # to simulate one task
_MOST_STEPS = 2_000_000
_GOOD_ENOUGH = 1.003  # times the lower bound
# If the usual orders end within this of each other, a search gains less than it costs.
_ALL_ALIKE = 1.025


class Link(NamedTuple):
    """The link's bytes a second: each direction alone, and while the other is busy too."""

    upload: float
    download: float
    upload_shared: float
    download_shared: float


class Cost(NamedTuple):
    """What one task asks of each stage."""

    upload_bytes: float
    kernel_s: float
    download_bytes: float


def fixed_order(name: str, sizes: Sequence[float]) -> list[int]:
    """Positions in `sizes`, the bytes that each task moves. Equal tasks stay as they were given."""
    if name == "given" or len(set(sizes)) <= 1:
        return list(range(len(sizes)))
    ranked = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=name == "descending")
    return ranked[::2] + ranked[1::2][::-1] if name == "organ-pipe" else ranked


def lower_bound(costs: Sequence[Cost], link: Link) -> float:
    """No order takes fewer seconds."""
    uploads, kernels, downloads = zip(*costs, strict=True)
    through_kernels = min(uploads) / link.upload + sum(kernels) + min(downloads) / link.download
    return float(max(through_kernels, sum(uploads) / link.upload, sum(downloads) / link.download))


def makespan(costs: Sequence[Cost], link: Link) -> float:
    """Seconds until the last download ends, for tasks in this order."""
    upload, download, upload_shared, download_shared = link
    now = kernel_end = download_end = 0.0
    # Uploads never pause, so every download runs at the shared rate until the last upload ends.
    spans: list[tuple[float, float, float]] = []  # of the downloads: ready, start, end
    first = 0  # those before it have ended
    for left, kernel_s, size in costs:
        while first < len(spans):
            _, start, end = spans[first]
            if start > now:
                if (alone := (start - now) * upload) >= left:
                    break
                left, now = left - alone, start
            if (shared := (end - now) * upload_shared) > left:
                left, now = 0.0, now + left / upload_shared
                break
            left, now, first = left - shared, end, first + 1
        now += left / upload
        kernel_end = (now if now > kernel_end else kernel_end) + kernel_s
        start = kernel_end if kernel_end > download_end else download_end
        download_end = start + size / download_shared
        spans.append((kernel_end, start, download_end))
    finish, faster = now, download_shared / download
    for ready, start, end in spans[first:]:
        finish = (ready if ready > finish else finish) + faster * (
            end - (start if start > now else now)
        )
    return finish


def best_order(costs: Sequence[Cost], link: Link) -> list[int]:
    """The fastest order that a search finds in a small part of the time that the tasks take."""
    bound = lower_bound(costs, link)
    share = _SEARCH_SHARE if len(costs) <= _LONG else _SEARCH_SHARE / 2
    tries = int(min(share * bound / _STEP_S, _MOST_STEPS) / len(costs))
    search = _Search(costs, link)
    for order in itertools.islice(search.candidates(), max(tries, 2)):
        search.consider(order)
        if search.seconds <= _GOOD_ENOUGH * bound:
            break
    return search.best


class _Search:
    def __init__(self, costs: Sequence[Cost], link: Link) -> None:
        self._costs, self._link = costs, link
        self.best: list[int] = []
        self.seconds, self._worst_s = math.inf, 0.0

    def consider(self, order: list[int]) -> None:
        costs = self._costs
        seconds = makespan([costs[index] for index in order], self._link)
        self._worst_s = max(self._worst_s, seconds)
        if seconds < self.seconds * (1 - 1e-6):
            self.best, self.seconds = order, seconds

    def candidates(self) -> Iterator[list[int]]:
        """The likeliest first. Each may depend on what became of those before it."""
        sizes = [upload + download for upload, _, download in self._costs]
        yield fixed_order("organ-pipe", sizes)
        yield self._johnson(1.0)
        yield fixed_order("descending", sizes)
        yield self._johnson(0.0)
        yield fixed_order("ascending", sizes)
        yield fixed_order("given", sizes)
        if self._worst_s <= _ALL_ALIKE * self.seconds:
            return
        count, before = len(sizes), math.inf
        while self.seconds < before:
            before = self.seconds
            for origin, target in _moves(count):
                order = self.best.copy()
                order.insert(target, order.pop(origin))
                yield order
            if self.seconds == before:
                for one, other in itertools.combinations(range(count), 2):
                    order = self.best.copy()
                    order[one], order[other] = order[other], order[one]
                    yield order

    def _johnson(self, weight: float) -> list[int]:
        """Johnson's rule for two stages, with `weight` times the kernel added to each copy."""
        up, down = self._link.upload_shared, self._link.download_shared
        keys = [
            (0, u / up + weight * k) if u / up < d / down else (1, -d / down - weight * k)
            for u, k, d in self._costs
        ]
        return sorted(range(len(keys)), key=keys.__getitem__)


def _moves(count: int) -> Iterator[tuple[int, int]]:
    """Every move of one task to another place. The ends, which fill and drain, come first."""
    for depth in range((count + 1) // 2):
        for distance in range(1, count):
            for target in {depth, count - 1 - depth}:
                for origin in (target + distance, target - distance):
                    if 0 <= origin < count and origin != target - 1:
                        yield origin, target
