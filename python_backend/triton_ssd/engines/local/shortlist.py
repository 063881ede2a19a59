"""The tokens that a draft needs logits for. Its head is a fifth of its weights, and most of that is for rare tokens.

A BPE vocabulary is in the order of frequency. So the shortlist is its start, and whatever the sequence has used.
That order is for the tokenizer's main language. Text that keeps leaving the shortlist gets the whole head.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.local.decoder import SPAN
from triton_ssd.speculation.paths import Tokens

_COMMON_SHARE = 4  # One token in so many is always listed,
_LEAST_COMMON = 12288  # and at least these.
_MOST_UNLISTED = 0.06  # of the recent tokens. Past that, the lost proposals cost more than the head.
_RECENT = 48  # tokens


class Shortlist(NamedTuple):
    """It follows from the tokens alone, so a node gets the same logits before its path is committed as after."""

    listed: NDArray[np.bool_]  # [span of the vocabulary]
    unlisted: float = 0.0  # a fading average

    @classmethod
    def of(cls, vocab_size: int) -> Self:
        return cls(np.arange(0, vocab_size, SPAN) < max(_LEAST_COMMON, vocab_size // _COMMON_SHARE))

    def after(self, tokens: Tokens) -> Self:
        listed, unlisted = self.listed.copy(), self.unlisted
        for token in tokens:
            unlisted += ((not listed[token // SPAN]) - unlisted) / _RECENT
            listed[token // SPAN] = True
        return type(self)(listed, unlisted)

    @property
    def spans(self) -> NDArray[np.bool_] | None:
        """For a `Query`."""
        return self.listed if self.unlisted < _MOST_UNLISTED and not self.listed.all() else None
