"""Prompt lookup: text tends to repeat what followed the same tokens before."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from triton_ssd.speculation.messages import Tokens

SHORTEST_MATCH, LONGEST_MATCH = 2, 16


class Match(NamedTuple):
    """The last `length` tokens came before, and were followed by `tokens`."""

    length: int = 0
    tokens: Tokens = ()

    def length_at(self, depth: int) -> int:
        """Once so many of its tokens have held."""
        return min(self.length + depth, LONGEST_MATCH)


class PromptLookup:
    """Looks up the end of one growing token list in the rest of it."""

    def __init__(self) -> None:
        self._text = ""  # A character for each token, so that the search runs in C and needs no index.

    def match(self, tokens: Sequence[int], count: int, shortest: int = SHORTEST_MATCH) -> Match:
        """The longest match, and of those the latest, with `count` tokens. A `shortest` of 0 finds none."""
        if not (count and shortest):
            return Match()
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        matched, end = 0, len(tokens) - 1
        for length in range(max(shortest, SHORTEST_MATCH), LONGEST_MATCH + 1):
            # A longer match cannot end later than a shorter one, so all searches together read the text once.
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                break
            matched, end = length, start + length
        period = len(tokens) - end  # A match close to the end means a loop: go round it.
        return Match(matched, tuple(tokens[end + step % period] for step in range(count if matched else 0)))
