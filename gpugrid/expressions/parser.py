"""How expressions are written."""

import re
from collections.abc import Callable

from gpugrid.errors import InputError
from gpugrid.expressions import terms
from gpugrid.expressions.terms import Expression
from gpugrid.units import SIZE_UNITS, TIME_UNITS, parse_size, parse_time

# These also bound how deep parsing and evaluation recurse.
MAX_CHARACTERS = 1000
MAX_TOKENS = 200
MAX_NESTING = 16

_TOKEN = re.compile(
    r"""(?P<version>\d+(?:\.\d+){2,})
      | (?P<number>(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d\d?)?)
        (?:\s*(?!(?:and|or|not|in|like)\b)(?P<unit>[a-zµ]+))?
      | (?P<text>'[^']*'|"[^"]*"|\u2018[^\u2019]*\u2019|\u201c[^\u201d]*\u201d)
      | (?P<word>[a-z_]\w*)
      | &&|\|\||[<>=!]=|\S""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_SPELLINGS = {"&&": "and", "||": "or", "!": "not", "=": "=="}


def parse(text: str) -> Expression:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the expression is over {MAX_CHARACTERS} characters; shorten it")
    return _Parser(text.replace("\xa0", " ")).whole()


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = list(_TOKEN.finditer(text))
        self.at = 0
        self.nesting = 0

    def whole(self) -> Expression:
        if len(self.tokens) > MAX_TOKENS:
            raise InputError(f"the expression is over {MAX_TOKENS} words and signs; shorten it")
        term = self.either()
        if self.at < len(self.tokens):
            raise self.expected("an operator such as 'and' or '>='")
        return term

    def either(self) -> Expression:
        return self.joined("or", lambda: self.joined("and", self.negation))

    def joined(self, word: str, operand: Callable[[], Expression]) -> Expression:
        start, parts = self.at, [operand()]
        while self.take(word):
            parts.append(operand())
        return parts[0] if len(parts) == 1 else terms.logic(word, self.since(start), parts)

    def negation(self) -> Expression:
        start = self.at
        if not self.take("not"):
            return self.comparison()
        operand = self.nested(self.negation)
        return terms.logic("not", self.since(start), [operand])

    def comparison(self) -> Expression:
        start, left, links = self.at, self.sum(), []
        while symbol := self.take(*terms.COMPARISONS, "in", "like", "not"):
            negated = symbol == "not"
            if negated and not (symbol := self.take("in", "like")):
                raise self.expected("'in' or 'like'")
            right = self.sum()
            link = terms.comparison(symbol, self.since(start), left, right)
            links.append(terms.logic("not", link.text, [link]) if negated else link)
            left = right
        if len(links) > 1:
            return terms.logic("and", self.since(start), links)
        return links[0] if links else left

    def sum(self) -> Expression:
        return self.folded(("+", "-"), lambda: self.folded(("*", "/"), self.value))

    def folded(self, symbols: tuple[str, ...], operand: Callable[[], Expression]) -> Expression:
        start, left = self.at, operand()
        while symbol := self.take(*symbols):
            right = operand()
            left = terms.arithmetic(symbol, self.since(start), left, right)
        return left

    def value(self) -> Expression:
        start = self.at
        if self.take("-"):
            operand = self.nested(self.value)
            zero = terms.constant("number", "0", 0.0)
            return terms.arithmetic("-", self.since(start), zero, operand)
        if opening := self.take("(", "["):
            items = [self.nested(self.either)]
            while self.take(","):
                items.append(self.nested(self.either))
            if not self.take(closing := ")" if opening == "(" else "]"):
                raise self.expected(repr(closing))
            if opening == "(" and len(items) == 1:
                return items[0]
            return terms.text_list(self.since(start), items)
        if self.at == len(self.tokens) or not (token := self.tokens[self.at]).lastgroup:
            raise self.expected("a fact, a number or text in quotes")
        self.at += 1
        return _literal(token)

    def nested(self, rule: Callable[[], Expression]) -> Expression:
        self.nesting += 1
        if self.nesting > MAX_NESTING:
            raise InputError(f"the expression nests over {MAX_NESTING} deep; flatten it")
        term = rule()
        self.nesting -= 1
        return term

    def take(self, *wanted: str) -> str:
        written = self.tokens[self.at][0].lower() if self.at < len(self.tokens) else ""
        if (symbol := _SPELLINGS.get(written, written)) not in wanted:
            return ""
        self.at += 1
        return symbol

    def since(self, start: int) -> str:
        return self.text[self.tokens[start].start() : self.tokens[self.at - 1].end()]

    def expected(self, what: str) -> InputError:
        if self.at == len(self.tokens):
            return InputError(f"{self.text!r} ends early; expected {what}")
        rest = self.text[self.tokens[self.at].start() :]
        return InputError(f"expected {what} at {rest[:30]!r}")


def _literal(token: re.Match[str]) -> Expression:
    written = token[0]
    if token["word"]:
        if written.lower() in ("true", "false"):
            return terms.constant("condition", written, written.lower() == "true")
        return terms.fact(written)
    if token["text"]:
        return terms.constant("text", written, written[1:-1])
    if token["version"]:
        return terms.constant("version", written, written)
    if not (unit := token["unit"]):
        return terms.constant("number", written, float(written))
    if unit == "m" or (unit.lower() in TIME_UNITS and unit != "M"):
        return terms.constant("time", written, parse_time(written))
    if unit.lower() in SIZE_UNITS:
        return terms.constant("size", written, parse_size(written))
    raise InputError(f"{written!r} has an unknown unit; write it like 8GiB or 10min")
