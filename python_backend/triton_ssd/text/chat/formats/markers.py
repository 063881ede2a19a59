"""Writes a format's fixed text in llguidance's Lark, with a token for each marker that has one."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from triton_ssd.text.chat.formats.spellings import ID, ID_PATTERN, Spellings

Piece = str | int  # text, or a token


@dataclass(frozen=True)
class Markers:
    tokens: tuple[tuple[str, int], ...] = ()  # by spelling, the longest first
    tags: frozenset[str] = frozenset()  # the markers that are no special tokens, and so may also stand in any text

    @classmethod
    def within(cls, spellings: Spellings, tokens: Mapping[str, int], tags: Collection[str]) -> Self:
        text = "\0".join(spellings)
        found = sorted((each for each in tokens if each in text), key=len, reverse=True)
        return cls(tuple((each, tokens[each]) for each in found), frozenset(tags).intersection(found))

    def split(self, text: str, tags_as_text: bool = False) -> list[Piece]:
        """Texts and tokens alternate. The first piece is always a text, which may be empty."""
        tokens = {spelling: token for spelling, token in self.tokens if not (tags_as_text and spelling in self.tags)}
        pieces = re.split(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})", text)
        return [tokens[piece] if index % 2 else piece for index, piece in enumerate(pieces)]

    def fixed(self, text: str) -> str:
        return " ".join(filter(None, map(_written, self.split(text))))

    def either(self, spellings: Spellings) -> str:
        if len(spellings) == 1:
            return self.fixed(spellings[0])
        ways = " | ".join(self.fixed(each) for each in spellings if each)
        return f"({ways}){'?' if '' in spellings else ''}" if ways else ""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def words(name: str) -> str:
    """A lexeme for each word of a name, which no format follows with a letter or a digit."""
    return " ".join(map(literal, re.findall(r"\w+|.", name)))


def _written(piece: Piece) -> str:
    """A lexeme for each letter. The lexer is greedy and never goes back, so it would confuse longer ones."""
    if isinstance(piece, int):
        return f"<[{piece}]>"
    return f" /{ID_PATTERN}/ ".join(" ".join(map(literal, text)) for text in piece.split(ID))
