"""Finds tokens by their bytes. A search reads the whole vocabulary, so its result is kept."""

import codecs
from functools import cached_property, lru_cache

from llguidance import LLTokenizer

Tokens = tuple[int, ...]

_CACHED_SEARCHES = 256
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # of UTF-8


class Vocabulary:
    def __init__(self, tokenizer: LLTokenizer, size: int) -> None:
        self._tokenizer, self._size = tokenizer, size
        self.starts_of = lru_cache(_CACHED_SEARCHES)(self._starts_of)
        self.completing = lru_cache(_CACHED_SEARCHES)(self._completing)
        self.within_character = lru_cache(_CACHED_SEARCHES)(self._within_character)

    def spell(self, token: int) -> bytes:
        """An id that only pads the model's vocabulary has no bytes."""
        return self._tokenizer.decode_bytes([token]) if token < self._size else b""

    def is_special(self, token: int) -> bool:
        return token < self._size and self._tokenizer.is_special_token(token)

    @cached_property
    def _spellings(self) -> list[bytes]:
        return [self.spell(token) for token in range(self._size)]

    def _starts_of(self, text: bytes) -> Tokens:
        """The tokens that start the text, the longest first. Of two with the same bytes, the one in use is first."""
        found = {token: each for token, each in enumerate(self._spellings) if each and text.startswith(each)}
        in_use = {token for token, each in found.items() if self._tokenizer.tokenize_bytes(each) == [token]}
        return tuple(sorted(found, key=lambda token: (len(found[token]), token in in_use), reverse=True))

    def _completing(self, start: bytes, words: tuple[bytes, ...]) -> Tokens:
        """The tokens after which `start` begins with one of the words, if white space before it is ignored."""
        return tuple(token for token, each in enumerate(self._spellings) if (start + each).lstrip().startswith(words))

    @cached_property
    def _continuations(self) -> dict[int, bytes]:
        spellings = enumerate(self._spellings)
        return {token: each for token, each in spellings if each and not each.strip(_CONTINUATION_BYTES)}

    def _within_character(self, start: bytes) -> Tokens:
        """The tokens that continue the character whose first bytes these are, and hold nothing beyond it."""
        return tuple(token for token, each in self._continuations.items() if _is_valid(start + each))


def _is_valid(text: bytes) -> bool:
    """Whether it is UTF-8, of which the last character may be unfinished."""
    try:
        codecs.utf_8_decode(text, "strict", False)
    except UnicodeDecodeError:
        return False
    return True
