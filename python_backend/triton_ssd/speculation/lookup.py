"""Prompt lookup: text tends to repeat what followed the same tokens before."""

import sys
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

from triton_ssd.speculation.paths import Tokens
from triton_ssd.speculation.sources import DRAFT, Suggestion, Weights

SHORTEST_MATCH, LONGEST_MATCH = 2, 16


class Lookup(NamedTuple):
    """A source. The last `length` tokens came before, and were followed by `tokens`.

    If it was found after forced tokens, `tokens` starts with those, and `length` is less by their number.
    """

    length: int = 0
    tokens: Tokens = ()

    def length_at(self, depth: int) -> int:
        """Once so many of its tokens have held."""
        return min(self.length + depth, LONGEST_MATCH)

    def suggest(self, path: Tokens, earlier: Suggestion | None) -> Suggestion | None:
        depth = len(path)
        if depth >= len(self.tokens) or path != self.tokens[:depth]:
            return None
        length, beside_draft = self.length_at(depth), earlier is not None and earlier.kind == DRAFT
        kind = f"lookup of {length} {'beside the draft' if beside_draft else 'beside a guess' if earlier else 'alone'}"
        share = length / (length + (24 if beside_draft else 4))
        return Suggestion(kind, {self.tokens[depth]: 1.0}, Weights(share, 0.0, 0.0))


class PromptLookup:
    """Looks up the end of one growing token list in the rest of it."""

    def __init__(self) -> None:
        self._text = ""  # A character for each token, so that the search runs in C and needs no index.

    def match(self, tokens: Sequence[int], count: int, shortest: int = SHORTEST_MATCH, forced: Tokens = ()) -> Lookup:
        """The longest match, and of those the latest, with `count` tokens. A `shortest` of 0 finds none.

        It goes by the text as it will be after the `forced` tokens.
        """
        if count <= len(forced) or not shortest:
            return Lookup()
        self._text += _as_text(tokens[len(self._text) :])
        text = self._text + _as_text(forced)
        matched, end = 0, len(text) - 1
        for length in range(max(shortest, SHORTEST_MATCH), LONGEST_MATCH + 1):
            # A longer match cannot end later than a shorter one, so all searches together read the text once.
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched, end = length, start + length
        if not matched:
            return Lookup()
        following = (*tokens[end : end + count], *forced[max(0, end - len(tokens)) :])
        looped = cycle(following)  # A match close to the end means a loop: go round it.
        return Lookup(matched - len(forced), (*forced, *islice(looped, count - len(forced))))


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(chr(token % sys.maxunicode) for token in tokens)
