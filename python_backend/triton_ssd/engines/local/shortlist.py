"""The tokens that a draft needs logits for. Its head is a fifth of its weights, and most of that is for rare tokens.

A BPE vocabulary is in the order of frequency. So the shortlist is its start, and whatever the sequence has used.
That order is for the tokenizer's main language. Text that keeps leaving the shortlist gets the whole head.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.local.decoder import SPAN
from triton_ssd.speculation.paths import Tokens

_COMMON_SHARE = 0.25  # This share of the vocabulary is always listed.
_LEAST_COMMON = 12288  # So are at least this many tokens.
_MOST_UNLISTED = 0.06  # If a larger share of the recent tokens was unlisted, lost proposals cost more than the head.
_RECENT = 48  # That share is a moving average over about so many tokens.


class Shortlist(NamedTuple):
    """The list follows from the tokens alone, so a node has the same logits before its path is committed as after."""

    listed: NDArray[np.bool_]  # [span of the vocabulary]
    unlisted: float = 0.0  # the share of the recent tokens that were not listed when they came

    @classmethod
    def of(cls, vocab_size: int) -> Self:
        return cls(np.arange(0, vocab_size, SPAN) < max(_LEAST_COMMON, int(_COMMON_SHARE * vocab_size)))

    def after(self, tokens: Tokens) -> Self:
        listed, unlisted = self.listed.copy(), self.unlisted
        for token in tokens:
            missed = 0.0 if listed[token // SPAN] else 1.0
            unlisted += (missed - unlisted) / _RECENT
            listed[token // SPAN] = True
        return type(self)(listed, unlisted)

    @property
    def spans(self) -> NDArray[np.bool_] | None:
        """The `shortlist` of a `Query`, which is None where the whole head is to run."""
        return self.listed if self.unlisted < _MOST_UNLISTED and not self.listed.all() else None
