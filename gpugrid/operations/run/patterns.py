"""Patterns for file names, written as in .gitignore."""

import re
from collections.abc import Iterable

from pathspec import GitIgnoreSpec


def matcher(patterns: Iterable[str]) -> GitIgnoreSpec:
    """Left to choose, pathspec takes Hyperscan, which fails on a name that is not UTF-8."""
    return GitIgnoreSpec.from_lines(patterns, backend="simple")


def literal(text: str) -> str:
    """The pattern that matches just `text`."""
    return re.sub(r"[\\*?\[\]!# ]", r"\\\g<0>", text)
