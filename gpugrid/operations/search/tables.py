"""A query as search.cu wants it: macros, and a block of bytes for the device."""

import re

import numpy as np

from gpugrid.operations.search.query import CASELESS, EXACT, Patterns, Query, Term, Values

_HASH = 0x9E3779B97F4A7C15
_FILTER_BITS_PER_KEY, _MAX_FILTER_LOG2 = 512, 24
_KEY = re.compile(b"[%c%c]*" % (EXACT, CASELESS))


def for_device(query: Query) -> tuple[dict[str, object], bytes]:
    if isinstance(query, Values):
        return _values(query)
    return {"Key": "u64" if len(query) > 1 else "u32"}, _patterns(query)


def _values(query: Values) -> tuple[dict[str, object], bytes]:
    """Constants are data, so that `v == 1` and `v == 2` share one compiled kernel."""
    constants: list[bytes] = []

    def code(term: Term) -> str:
        if term.name == "v":
            return "v"
        if term.name == "constant":
            constants.append(term.constant.ljust(8, b"\0"))
            return f"np::decode<{_type(term.dtype)}>(query[{len(constants) - 1}])"
        arguments = (f"{_type(term.operand_dtype)}({code(a)})" for a in term.arguments)
        return f"np::{term.name}({', '.join(arguments)})"

    stored = np.dtype(query.stored)
    macros: dict[str, object] = {
        "Key": "u32",
        "VALUE_TYPE": _type(stored.name),
        "VALUE_BYTES": stored.itemsize,
        "SWAP_BYTES": int(stored.str[0] == ">"),
        "CONDITION": code(query.condition),
    }
    return macros, b"".join(constants) or bytes(8)


def _type(dtype: str) -> str:
    return "np::bool_" if dtype == "bool" else f"np::{dtype}"


def _patterns(query: Patterns) -> bytes:
    key_mask = CASELESS if CASELESS in query.masks else EXACT
    folded = (np.frombuffer(query.values, np.uint8) & key_mask).tobytes()
    keyed, start = [], 0
    for number, length in enumerate(query.lengths.tolist()):
        fixed = _KEY.match(query.masks, start, start + length)
        assert fixed
        keyed.append((folded[start : fixed.end()], start, length, number))
        start += length
    keyed.sort()

    filter_log2 = min((_FILTER_BITS_PER_KEY * len(keyed)).bit_length(), _MAX_FILTER_LOG2)
    bits = bytearray(2**filter_log2 // 8)
    entries, head_lengths, prefixes = [], 0, [(b"", -1)]
    for index, (key, start, length, number) in enumerate(keyed):
        while not key.startswith(prefixes[-1][0]):
            prefixes.pop()
        entries.append((start, length, len(key), prefixes[-1][1], number))
        prefixes.append((key, index))
        head = next(n for n in (8, 4, 2, 1, 0) if n <= len(key))
        head_lengths |= 1 << head
        bit = (int.from_bytes(key[:head], "little") + head) * _HASH % 2**64 >> (64 - filter_log2)
        bits[bit // 8] |= 1 << bit % 8
    table = len(keyed), len(query.values), key_mask, head_lengths, filter_log2
    parts = np.array(table, "<u4").tobytes(), bits, np.array(entries, "<i4").tobytes()
    return b"".join((*parts, query.values, query.masks))
