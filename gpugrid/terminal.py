"""Text on a terminal that may be showing a progress bar."""

import contextlib
from collections.abc import Iterator
from typing import Any

bars: list[Any] = []  # tqdm's, of the jobs that are running


@contextlib.contextmanager
def without_bar() -> Iterator[None]:
    """Takes the bar off its line while something else is written."""
    shown = [bar for bar in bars.copy() if bar.last_print_t >= bar.start_t + bar.delay]
    for bar in shown:
        bar.clear()
    yield
    for bar in shown:
        bar.refresh()
