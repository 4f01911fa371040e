"""Turns a condition such as ``10 <= v < 20`` into a tree of operations, typed as NumPy types them.

Python's parser reads the text. Nothing of it is run, or reaches a compiler.
"""

import ast
import functools
import itertools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gpugrid.errors import InputError
from gpugrid.operations.search.query import Term

_MAX_CHARACTERS, _MAX_TERMS, _MAX_CONSTANT_BITS = 2000, 400, 1024

# As in NumPy, a plain number has no type until it meets an operand that has one.
_Operand: TypeAlias = Term | int | float

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.LShift: "left_shift",
    ast.RShift: "right_shift",
    ast.USub: "negative",
    ast.Invert: "invert",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_FUNCTIONS = {"abs": "absolute", "isnan": "isnan", "isinf": "isinf", "isfinite": "isfinite"}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "negative": operator.neg,
    "invert": operator.invert,
    "absolute": abs,
    "isnan": math.isnan,
    "isinf": math.isinf,
    "isfinite": math.isfinite,
}
_TOO_LONG = "it is too long; split it, and narrow with --within"


def parse_condition(text: str, dtype: np.dtype[Any]) -> Term:
    """The test that `text` makes of a value `v` of that type."""
    try:
        if len(text) > _MAX_CHARACTERS:
            raise InputError(_TOO_LONG)
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(" ".join(text.split()), mode="eval").body
        term = _operand(tree, Term("v", dtype.name))
        if not isinstance(term, Term):
            raise InputError("it does not test v; write it like 'v == 1234'")
        return _truth(term)
    except InputError as error:
        problem = str(error)
    except (RecursionError, MemoryError):
        problem = _TOO_LONG
    except (SyntaxError, ValueError):
        problem = "it is not a condition; write it like 'v == 1234' or 'v > 9 and v % 5 == 0'"
    raise InputError(f"--where {text[:60]!r}: {problem}")


def _operand(node: ast.expr, value: Term) -> _Operand:
    def of(child: ast.expr) -> _Operand:
        return _operand(child, value)

    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id="v"):
            return value
        case ast.Name(id=name) if name.lower() in ("nan", "inf"):
            return float(name)
        case ast.Name(id=name):
            raise InputError(f"{name!r} is unknown; the value is called v")
        case ast.UnaryOp(op=ast.UAdd()):
            return of(node.operand)
        case ast.UnaryOp(op=ast.Not()):
            return _call("invert", _truth(of(node.operand)))
        case ast.UnaryOp():
            return _call(_OPERATORS[type(node.op)], of(node.operand))
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _call(_OPERATORS[type(node.op)], of(node.left), of(node.right))
        case ast.BoolOp():
            name = "bitwise_and" if isinstance(node.op, ast.And) else "bitwise_or"
            return _joined(name, [_truth(of(child)) for child in node.values])
        case ast.Compare() if all(type(op) in _OPERATORS for op in node.ops):
            pairs = itertools.pairwise(map(of, (node.left, *node.comparators)))
            names = (_OPERATORS[type(op)] for op in node.ops)
            return _joined("bitwise_and", [_call(n, *p) for n, p in zip(names, pairs, strict=True)])
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in _FUNCTIONS:
            return _call(_FUNCTIONS[name], of(argument))
    raise InputError(
        f"{ast.unparse(node)[:40]} is not allowed; use v, numbers, operators, "
        + ", ".join(_FUNCTIONS)
    )


def _joined(name: str, operands: list[_Operand]) -> _Operand:
    return functools.reduce(functools.partial(_call, name), operands)


def _truth(operand: _Operand) -> Term:
    if not isinstance(operand, Term):
        return _constant(bool(operand), np.dtype(bool))
    return operand if operand.dtype == "bool" else _typed("not_equal", (operand, 0))


def _call(name: str, *operands: _Operand) -> _Operand:
    if any(isinstance(operand, Term) for operand in operands):
        return _typed(name, operands)
    return _folded(name, operands)


def _folded(name: str, numbers: tuple[Any, ...]) -> int | float:
    try:
        if name in ("power", "left_shift") and numbers[1] > _MAX_CONSTANT_BITS:
            raise OverflowError
        result = _ON_NUMBERS[name](*numbers)
        if isinstance(result, float) or int.bit_length(result) <= _MAX_CONSTANT_BITS:
            number: int | float = result
            return number
    except (ArithmeticError, TypeError, ValueError):
        pass
    raise InputError(f"the {name} of its constants is undefined or too large; write the number out")


def _typed(name: str, operands: tuple[_Operand, ...]) -> Term:
    if name == "power":
        raise InputError("** takes constants only; write v * v")
    kinds = [
        np.dtype(x.dtype) if isinstance(x, Term) else np.dtype(bool) if type(x) is bool else type(x)
        for x in operands
    ]
    try:
        *inputs, result = getattr(np, name).resolve_dtypes((*kinds, None))
        if len(set(inputs)) > 1:
            raise TypeError
    except TypeError:
        types = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
        raise InputError(
            f"{name} does not apply to {types}; check the type, and the brackets around comparisons"
        ) from None
    if name in _COMPARISONS and inputs[0].kind in "iu":
        limits = np.iinfo(inputs[0])
        if any(not isinstance(x, Term) and not limits.min <= x <= limits.max for x in operands):
            # Every value lies on one side of such a number, as 0 does.
            answer = _COMPARISONS[name](*(0 if isinstance(x, Term) else x for x in operands))
            return _truth(answer)
    arguments = tuple(x if isinstance(x, Term) else _constant(x, inputs[0]) for x in operands)
    term = Term(name, result.name, arguments, inputs[0].name)
    if term.size > _MAX_TERMS:
        raise InputError(_TOO_LONG)
    return term


def _constant(number: int | float, dtype: np.dtype[Any]) -> Term:
    try:
        with np.errstate(over="ignore"):
            stored = np.array(number, dtype.newbyteorder("<"))
    except OverflowError:
        raise InputError(f"{number!r:.40} does not fit in {dtype}; use a wider --type") from None
    return Term("constant", dtype.name, constant=stored.tobytes())
