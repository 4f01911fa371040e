"""Reads a table of parameters as a spreadsheet saves it. Its values stay text."""

import csv
import io
import re
from collections import Counter
from pathlib import Path

from gpugrid.client import log
from gpugrid.errors import InputError
from gpugrid.operations.run.sweep import Axis
from gpugrid.text import decode_text
from gpugrid.units import MIB

_MOST_BYTES = 64 * MIB
_SEPARATORS = "\t;,|"
_SAYS_SEPARATOR = re.compile(r'"?sep=(.)"?\s*\n')  # Excel's first line
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?[\d.\s]+,\d+(?:[eE][+-]?\d+)?")
_SAVE_AS = 'save it as "CSV UTF-8"'

Row = tuple[int, list[str]]  # its line, and its cells


def read(file: Path, used: set[str]) -> Axis:
    """One row a task. `used` are the names in the command, which tell the header from a title."""
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise InputError(f"{file} is over 64 MiB, so not a table of parameters")
        text = decode_text(file.read_bytes())
        if "\0" in text:
            raise UnicodeError
        header, rows, separator = _table(text, used)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}; check --params") from None
    except UnicodeError:
        raise InputError(f"{file} is not UTF-8 text; {_SAVE_AS}") from None
    except csv.Error as error:
        raise InputError(f"{file}: {error}; {_SAVE_AS}") from None
    if not rows:
        raise InputError(f"{file} has no rows; give a line of names, then a line for each task")
    named = [at for at, name in enumerate(header) if name]
    for line, cells in rows:
        if len(cells) <= named[-1] or any(cells[named[-1] + 1 :]):
            raise InputError(
                f"{file}, line {line}: not one value for each name ({len(cells)} for {len(named)});"
                f" remove the line if it is no task, and put quotes round a value that holds"
                f" {separator!r}"
            )
    for at in named:
        if header[at] in used and (doubt := _doubt([(line, cells[at]) for line, cells in rows])):
            log.warning("%s, line %d: %s %s", file, doubt[0], header[at], doubt[1])
    values = (tuple(cells[at] for at in named) for _, cells in rows)
    return Axis(tuple(header[at] for at in named), tuple(values))


def _doubt(column: list[tuple[int, str]]) -> tuple[int, str] | None:
    """The first cell that may not be meant as a value, as in a row of units or totals."""
    words = [(line, cell) for line, cell in column if not _NUMBER.fullmatch(cell)]
    for line, cell in words:
        if not cell:
            return line, "is empty, and its task gets an empty text"
        if _DECIMAL_COMMA.fullmatch(cell):
            return line, f"is {cell}, which the program gets with its comma"
    if len(words) == 1 and len(column) > 2:
        return words[0][0], f"is {words[0][1]!r} where all other rows have numbers; is it a task?"
    return None


def _table(text: str, used: set[str]) -> tuple[list[str], list[Row], str]:
    """The header, the rows below it, and the separator that gave the most of the names in use."""
    said = _SAYS_SEPARATOR.match(text)
    text = "\n" + text[said.end() :] if said else text
    tables = [(*_split(text, each, used), each) for each in (said[1] if said else _SEPARATORS)]

    def merit(table: tuple[list[str], list[Row], str]) -> tuple[int, int, bool]:
        return len(used & {*table[0]}), len(table[0]), table[2] == ","

    separator = max(tables, key=merit)[2]
    return *_split(text, separator, used, strict=True), separator


def _split(
    text: str, separator: str, used: set[str], strict: bool = False
) -> tuple[list[str], list[Row]]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    stripped = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    rows = [row for row in stripped if any(row[1])]
    if not rows:
        return [], []
    spelling = {name.lower(): name for name in used}
    width = Counter(sum(map(bool, cells)) for _, cells in rows).most_common(1)[0][0]

    def merit(at: int) -> tuple[int, bool]:
        cells = rows[at][1]
        return len({each.lower() for each in cells} & {*spelling}), sum(map(bool, cells)) >= width

    at = max(range(min(len(rows), 20)), key=merit)
    names = rows[at][1]
    header = [
        name
        if name in used or spelling.get(name.lower()) in names
        else spelling.get(name.lower(), name)
        for name in names
    ]
    return header, [row for row in rows[at + 1 :] if row[1] != names]
