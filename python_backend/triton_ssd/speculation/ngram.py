"""Proposals without a draft model: text tends to repeat what followed the same tokens before."""

from collections.abc import Sequence

from triton_ssd.speculation.messages import Tokens

_MATCH_LENGTHS = (4, 3, 2)


class NgramIndex:
    """Looks up the end of one growing token list in the rest of it."""

    def __init__(self) -> None:
        self._followers: dict[Tokens, int] = {}  # n-gram -> where the tokens after its latest use start
        self._indexed = 0

    def propose(self, tokens: Sequence[int], lookahead: int) -> Tokens:
        self._index(tokens)
        for length in _MATCH_LENGTHS:
            if start := self._followers.get(tuple(tokens[-length:])):
                period = len(tokens) - start  # A match close to the end means a loop: go round it.
                return tuple(tokens[start + step % period] for step in range(lookahead))
        return ()

    def _index(self, tokens: Sequence[int]) -> None:
        for start in range(self._indexed, len(tokens)):
            for length in _MATCH_LENGTHS:
                if length <= start:
                    self._followers[tuple(tokens[start - length : start])] = start
        self._indexed = len(tokens)
