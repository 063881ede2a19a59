"""Looks for spellings in a text that comes in pieces.

A `Reading` is a generator that yields whenever it needs more text. So a parser is written as if it had the whole text,
and what it finds does not depend on the pieces.
"""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

import regex

from triton_ssd.text.chat.formats.spellings import ID, ID_PATTERN, NAME, SLOT, TYPE, Spellings, trigger

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Emit = Callable[[str], None]

_SLOTS = {NAME: "(?P<name>[A-Za-z0-9_.:-]{1,128})", ID: ID_PATTERN, TYPE: "(?P<type>[a-z]{1,16})"}


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # what has come, and has not been taken
        self.ended = False  # No more will come.
        self.position = 0  # where `text` starts within the answer
        self.taken = ""  # what has been taken since the parser last emptied this
        self._sought: Spellings = ()

    @property
    def is_within_markup(self) -> bool:
        """Whether the text that is held back has begun one of the spellings that are looked for."""
        return _is_cut_off(self.text, self._sought) or _is_cut_off(self.text.lstrip(), self._sought)

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self.position += len(taken)
        self.taken += taken
        return taken

    def has_more(self) -> Reading[bool]:
        while not (self.text or self.ended):
            yield
        return bool(self.text)

    def skip_space(self) -> Reading[None]:
        while (yield from self.has_more()) and self.text[0].isspace():
            self.take(len(self.text) - len(self.text.lstrip()))

    def accept(self, spellings: Spellings, after_space: bool = False) -> Reading[regex.Match[str] | None]:
        """Take the longest spelling that comes next. One that the answer's end cuts off is taken, but not returned."""
        pattern, self._sought = _pattern(spellings, after_space), spellings
        while not self.ended and _unfinished(spellings, after_space).match(self.text, partial=True):
            yield
        found = pattern.match(self.text)
        # A function's name that reaches the end of the text may be only the start of one.
        if found and not ("name" in pattern.groupindex and found.end("name") == len(self.text)):
            self.take(found.end())
            return found
        if self.is_within_markup and pattern.match(self.text, partial=True):
            self.take(len(self.text))
        return None

    def until(self, spellings: Spellings, emit: Emit, trim: bool = False) -> Reading[bool]:
        """Emit the text before the first spelling, and say whether one came. `trim` drops the space before it."""
        pattern, self._sought = _pattern(spellings), spellings
        space = 0  # So much white space is held back. It may be long, so it is not searched again.
        while True:
            found = pattern.search(self.text, space, partial=True)
            start = found.start() if found else len(self.text)
            is_whole = bool(found and not found.partial)
            is_over = is_whole or (self.ended and _is_cut_off(self.text[start:], spellings))
            if self.ended and not is_over:
                emit(self.take(len(self.text)))
                return False
            new = self.text[space:start].rstrip() if trim else self.text[:start]
            kept = space + len(new) if new else 0
            emit(self.take(kept))
            space = start - kept
            if is_over:
                self.take(space)
                return True
            yield

    def may_start_with(self, spellings: Spellings, text: str) -> bool:
        return bool(_pattern(spellings, after_space=False).match(self.text + text, partial=True))


def _is_cut_off(text: str, spellings: Spellings) -> bool:
    """Whether the text starts with the trigger of a spelling. If an answer ends there, that is markup and no text."""
    return text.startswith(tuple(filter(None, map(trigger, spellings))))


@lru_cache(256)
def _unfinished(spellings: Spellings, after_space: bool) -> regex.Pattern[str]:
    """A pattern that matches, and only partially, where the text so far could go on to a spelling."""
    return regex.compile(f"{_pattern(spellings, after_space).pattern}(*FAIL)")


@lru_cache(256)
def _pattern(spellings: Spellings, after_space: bool = False) -> regex.Pattern[str]:
    """A pattern for any of the spellings. Of two that match, the longer wins."""
    ways = [
        "".join(_SLOTS.get(piece) or regex.escape(piece) for piece in SLOT.split(spelling))
        for spelling in sorted(spellings, key=len, reverse=True)
    ]
    space = r"\s*" if after_space else ""
    return regex.compile(f"{space}(?:{'|'.join(ways) if ways else '(?!)'})")
