"""A regular expression for the numerals of a fixed width that lie in some ranges."""

import math
from collections import defaultdict
from functools import cache

Ranges = tuple[tuple[int, int], ...]  # sorted, and each with both its ends
Places = tuple[tuple[str, str], ...]  # for each, what comes before it, and its digits


def clipped(ranges: Ranges, start: int, end: int, origin: int = 0) -> Ranges:
    inside = ((max(low, start), min(high, end)) for low, high in ranges)
    return tuple((low - origin, high - origin) for low, high in inside if low <= high)


@cache
def numerals(ranges: Ranges, places: Places) -> str:
    """Empty if there are none. Digits that leave the same choices share a branch."""
    if not places:
        return ""
    (before, digits), rest = places[0], places[1:]
    unit = math.prod(len(later) for _, later in rest)
    branches: defaultdict[Ranges, str] = defaultdict(str)
    for value, digit in enumerate(digits):
        if inside := clipped(ranges, value * unit, (value + 1) * unit - 1, origin=value * unit):
            branches[inside] += digit + digit.upper() * digit.isalpha()
    ways = [f"[{first}]{numerals(inside, rest)}" for inside, first in branches.items()]
    return f"{before}({'|'.join(ways)})" if ways else ""
