"""``--require`` and ``--rank``: expressions over a worker's facts, never run as Python."""

import functools

from gpugrid.errors import InputError
from gpugrid.expressions.parser import parse
from gpugrid.expressions.terms import NUMERIC, Expression, Facts, describe

__all__ = ["Expression", "Facts", "check_rank", "check_require", "unmet"]


@functools.lru_cache(maxsize=256)
def check_require(text: str) -> Expression:
    """The condition that `text` states. Raises InputError if it states none."""
    return _checked("require", text, ("condition",), "a condition, such as vram >= 8GiB")


@functools.lru_cache(maxsize=256)
def check_rank(text: str) -> Expression:
    """The preference that `text` states: a number, or a condition that counts as 1 or 0."""
    return _checked("rank", text, (*NUMERIC, "condition"), "a number, such as vram or -score")


def unmet(condition: Expression, facts: Facts) -> list[str]:
    """Each part of `condition` that rules these facts out, with the values that it read."""
    if condition.evaluate(facts):
        return []
    if condition.conjuncts:
        return [reason for part in condition.conjuncts for reason in unmet(part, facts)]
    values = ", ".join(describe(name, facts) for name in sorted(condition.reads))
    return [f"fails {condition.text}" + (f" ({values})" if values else "")]


def _checked(option: str, text: str, kinds: tuple[str, ...], wanted: str) -> Expression:
    try:
        term = parse(text)
        if term.kind not in kinds:
            raise InputError(f"{term.text!r} is not {wanted}")
    except InputError as error:
        raise InputError(f"{option}: {error}") from None
    return term
