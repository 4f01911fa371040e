"""The options of a filter as users give them."""

from typing import Annotated

from gpugrid.operations.common.options import ReadOptions
from gpugrid.options import Option


class FilterOptions(ReadOptions, total=False):
    """How to read the input, and which results to keep."""

    decimate: Annotated[int | None, Option("Keep only every Kth sample.", "K")]
    chunk: Annotated[int | str, Option("Input bytes in each task, at most.", "auto|SIZE", "auto")]
