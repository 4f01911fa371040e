"""A search's options as users give them."""

from collections.abc import Iterable
from typing import Annotated, Any, TypedDict

from gpugrid.options import Option


class SearchOptions(TypedDict, total=False):
    """What to find, apart from a pattern, and where."""

    hex: Annotated[
        str | Iterable[str] | None, Option("Bytes to find.", "'DE AD ?? EF'", repeats=True)
    ]
    type: Annotated[Any, Option("i8 to i64, u8 to u64, f16 to f64; i32be.", "T")]
    where: Annotated[str | None, Option("Values to find: '10 <= v < 20'.", "EXPR")]
    encoding: Annotated[str, Option("utf-8 (default), utf-16le, utf-16be, hex.", "NAME", "utf-8")]
    ignore_case: Annotated[bool, Option("A to Z match a to z.", short="-i")]
    align: Annotated[int | None, Option("Only offsets that are multiples of N.", "N")]
    within: Annotated[Any, Option("Only an earlier result's offsets.", "EARLIER.npy")]
    count: Annotated[bool, Option("Only say how many.", short="-c")]
    max_count: Annotated[int | None, Option("Stop at N hits.", "N", short="-m")]
    chunk: Annotated[int | str, Option("Input bytes in each chunk.", "auto|SIZE", "auto")]
    pid: Annotated[int | None, Option("Search this process's memory.", "PID")]
    send_memory: Annotated[bool, Option("Let that memory go to the grid's machines.")]
