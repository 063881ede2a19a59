"""Finds tokens by their bytes. A search reads the whole vocabulary, so its result is kept."""

import codecs
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Tokens = tuple[int, ...]

_CACHED_SEARCHES = 256
_LATER_BYTES = bytes(range(0x80, 0xC0))  # of a character in UTF-8


class Vocabulary:
    def __init__(self, tokenizer: "LLTokenizer", size: int) -> None:
        self._tokenizer, self._size = tokenizer, size
        self.starts_of = lru_cache(_CACHED_SEARCHES)(self._starts_of)
        self.completing = lru_cache(_CACHED_SEARCHES)(self._completing)
        self.within_character = lru_cache(_CACHED_SEARCHES)(self._within_character)

    def spell(self, token: int) -> bytes:
        """A row that only pads the model has no bytes."""
        return self._tokenizer.decode_bytes([token]) if token < self._size else b""

    def is_special(self, token: int) -> bool:
        return token < self._size and self._tokenizer.is_special_token(token)

    @cached_property
    def _spellings(self) -> list[bytes]:
        return [*map(self.spell, range(self._size))]

    def _starts_of(self, text: bytes) -> Tokens:
        """Those with which the text can start, the longest first. A byte may have two, of which one is in use."""
        found = {token: each for token, each in enumerate(self._spellings) if each and text.startswith(each)}
        in_use = {token for token, each in found.items() if self._tokenizer.tokenize_bytes(each) == [token]}
        return tuple(sorted(found, key=lambda token: (len(found[token]), token in in_use), reverse=True))

    def _completing(self, start: bytes, words: tuple[bytes, ...]) -> Tokens:
        """Those that make one of the words of this start of a text. White space may come before it."""
        return tuple(token for token, each in enumerate(self._spellings) if (start + each).lstrip().startswith(words))

    @cached_property
    def _later_bytes(self) -> dict[int, bytes]:
        return {token: each for token, each in enumerate(self._spellings) if each and not each.strip(_LATER_BYTES)}

    def _within_character(self, start: bytes) -> Tokens:
        """Those that go on with the character that has these first bytes, and have nothing beyond it."""
        return tuple(token for token, each in self._later_bytes.items() if _is_valid(start + each))


def _is_valid(text: bytes) -> bool:
    """Its last character may be unfinished."""
    try:
        codecs.utf_8_decode(text, "strict", False)
    except UnicodeDecodeError:
        return False
    return True
