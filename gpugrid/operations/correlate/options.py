"""The options of a correlation as users give them."""

from typing import Annotated

from gpugrid.operations.common.options import ReadOptions
from gpugrid.options import Option


class CorrelateOptions(ReadOptions, total=False):
    """How to read the input, how to score it, and what to keep."""

    normalize: Annotated[
        str, Option("Divide by nothing, or by one or both norms.", "none|template|pearson", "none")
    ]
    output: Annotated[
        str | None, Option("By default peaks with a threshold, and max without.", "peaks|max|full")
    ]
    threshold: Annotated[float | str | None, Option("The least score of a peak.", "T")]
    min_gap: Annotated[
        int | None,
        Option("A peak is the best this far each way; by default its template's length.", "N"),
    ]
    absolute: Annotated[bool, Option("Judge real scores by their magnitude.")]
    chunk: Annotated[int | str, Option("Input bytes in each task, at most.", "auto|SIZE", "auto")]
