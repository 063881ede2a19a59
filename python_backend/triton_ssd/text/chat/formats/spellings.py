"""The fixed text of a format. A model may have several ways to write the same thing, and the usual one comes first.

A spelling is literal text, but for the slots below.
"""

import re
from collections.abc import Mapping
from itertools import product
from os.path import commonprefix

Spellings = tuple[str, ...]

NAME = "$name"  # of a function
ID = "$id"  # This is a call's id or number. It is dropped, since a model's ids are not unique.
KEY = "$key"  # of an argument
TYPE = "$type"  # a word for an argument's type

SLOT = re.compile(r"(\$(?:name|id|key|type))")
ID_PATTERN = "[A-Za-z0-9]{1,9}"
_FIRST_MARKER = re.compile(r"[^>\]]*.?")
MARKER = re.compile(r"<[^<>$\n]+>|\[/?[A-Z_]+\]")


def joined(*parts: str | Spellings) -> Spellings:
    """Every way to write the parts one after the other."""
    choices = [(part,) if isinstance(part, str) else part for part in parts]
    return tuple(dict.fromkeys(map("".join, product(*choices))))


def filled(spelling: str, slots: Mapping[str, str]) -> str:
    return SLOT.sub(lambda slot: slots[slot[0]], spelling)


def head(spellings: Spellings) -> str:
    """The fixed text with which they all start."""
    return SLOT.split(commonprefix(spellings))[0]  # noqa: RUF071


def markers_in(*spellings: str) -> list[str]:
    """Whatever looks like a tag in these spellings. A tokenizer often has a token for it."""
    return [marker for spelling in spellings for marker in MARKER.findall(spelling)]


def trigger(spelling: str) -> str:
    """A spelling up to the end of its first marker. Once a model has written that, a grammar holds it to the rest."""
    fixed = SLOT.split(spelling)[0]
    return str(_FIRST_MARKER.findall(fixed)[0])
