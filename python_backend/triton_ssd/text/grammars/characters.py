"""Regular expressions for ranges of numerals, and for the ways in which JSON spells characters between its quotes."""

import math
from collections import defaultdict
from functools import cache

Ranges = tuple[tuple[int, int], ...]  # sorted, and each with both its ends
Places = tuple[tuple[str, str], ...]  # for each place of a numeral, the text before it and the digits that it may have

EVERYTHING: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))

_HEX = "0123456789abcdef"
_PLANE = 0x10000
_UNESCAPED = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_SHORT_ESCAPES = {'"': '"', "\\": r"\\", "/": r"\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_SINGLE: Places = ((r"\\u", _HEX), ("", _HEX), ("", _HEX), ("", _HEX))
# A surrogate pair is a numeral that counts from the start of the second plane.
_PAIR: Places = ((r"\\u[dD]", "89ab"), ("", _HEX), ("", _HEX), (r"\\u[dD]", "cdef"), ("", _HEX), ("", _HEX))


def clipped(ranges: Ranges, start: int, end: int, origin: int = 0) -> Ranges:
    """What the ranges have from start to end, counted from the origin."""
    inside = ((max(low, start), min(high, end)) for low, high in ranges)
    return tuple((low - origin, high - origin) for low, high in inside if low <= high)


@cache
def numerals(ranges: Ranges, places: Places) -> str:
    """The numerals within the ranges, or "" if there are none. Digits that leave the same choices share a branch."""
    if not places:
        return ""
    (before, digits), *rest = places
    unit = math.prod(len(later) for _, later in rest)
    branches: defaultdict[Ranges, str] = defaultdict(str)
    for value, digit in enumerate(digits):
        if inside := clipped(ranges, value * unit, (value + 1) * unit - 1, origin=value * unit):
            branches[inside] += digit + digit.upper() if digit.isalpha() else digit
    ways = [f"[{first}]{numerals(inside, tuple(rest))}" for inside, first in branches.items()]
    return f"{before}({'|'.join(ways)})" if ways else ""


@cache
def json_character(ranges: Ranges) -> str:
    """One of these characters, as itself or as any of its escapes."""
    plain = _class(ranges, _UNESCAPED)
    short = "".join(letter for each, letter in _SHORT_ESCAPES.items() if clipped(ranges, ord(each), ord(each)))
    spellings = [
        f"[{plain}]" if plain else "",
        rf"\\[{short}]" if short else "",
        numerals(clipped(ranges, 0, _PLANE - 1), _SINGLE),
        numerals(clipped(ranges, _PLANE, 0x10FFFF, origin=_PLANE), _PAIR),
    ]
    return f"/{'|'.join(filter(None, spellings))}/"


def raw_character(ranges: Ranges) -> str:
    """One of these characters, for a format that writes its strings without escapes."""
    return f"/[{_class(ranges, EVERYTHING)}]/"


def _class(ranges: Ranges, within: Ranges) -> str:
    return "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for part in within for low, high in clipped(ranges, *part))
