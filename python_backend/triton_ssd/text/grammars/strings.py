"""Regular expressions for the ways in which JSON spells characters between its quotes."""

import json
import re
from functools import cache

from triton_ssd.text.grammars.digits import Places, Ranges, clipped, numerals

_HEX = "0123456789abcdef"
_PLANE = 0x10000
_UNESCAPED = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_SHORT_ESCAPES = {'"': '"', "\\": r"\\", "/": r"\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
# A surrogate pair counts from the second plane.
_SINGLE: Places = ((r"\\u", _HEX), ("", _HEX), ("", _HEX), ("", _HEX))
_PAIR: Places = ((r"\\u[dD]", "89ab"), ("", _HEX), ("", _HEX), (r"\\u[dD]", "cdef"), ("", _HEX), ("", _HEX))
_NEVER_ESCAPED = re.compile("([a-zA-Z0-9_. -]+)|(.)", re.DOTALL)

EVERYTHING: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))


@cache
def character(ranges: Ranges) -> str:
    """One of these characters, as itself or as any of its escapes."""
    plain = "".join(_range(*each) for part in _UNESCAPED for each in clipped(ranges, *part))
    short = "".join(letter for each, letter in _SHORT_ESCAPES.items() if clipped(ranges, ord(each), ord(each)))
    spellings = [
        plain and f"[{plain}]",
        short and rf"\\[{short}]",
        numerals(clipped(ranges, 0, _PLANE - 1), _SINGLE),
        numerals(clipped(ranges, _PLANE, 0x10FFFF, origin=_PLANE), _PAIR),
    ]
    return f"/{'|'.join(filter(None, spellings))}/"


def unescaped_character(ranges: Ranges) -> str:
    """One of these characters, for a format that writes its strings as they are."""
    return f"/[{''.join(_range(*each) for part in EVERYTHING for each in clipped(ranges, *part))}]/"


def _range(low: int, high: int) -> str:
    return rf"\x{{{low:x}}}-\x{{{high:x}}}"


def pieces(text: str, fully: bool = False) -> list[str]:
    """A text that the schema itself gives, as a row of terminals.

    No encoder escapes an ASCII letter or digit. Unless `fully`, they stand as they are, which leaves a model that has
    not seen the schema no choice within a name, and makes a long enum cheap.
    """
    found = [("", each) for each in text] if fully else _NEVER_ESCAPED.findall(text)
    return [json.dumps(run) if run else character(((ord(other), ord(other)),)) for run, other in found] or ['""']
