"""How draft and target each pick a token from a row of shaped logits, so that the two often agree."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from triton_ssd.sampling import rejection
from triton_ssd.sampling.acceptance import Draw, Expansion
from triton_ssd.sampling.sampler import Logits, pick_and_rank, pick_token
from triton_ssd.sampling.settings import Sampling


class Rule(Protocol):
    """Both methods give None for a row that has a NaN or allows no token."""

    def draft(self, logits: Logits, position: int, recent: Sequence[int]) -> Expansion | None:
        """The `recent` tokens tell this node from every other one at its position."""

    def verify(self, logits: Logits, position: int, draw: Draw | None) -> int | None:
        """The target's token."""


def rule_for(sampling: Sampling) -> Rule:
    return _Rejection(sampling) if sampling.rejects else _SharedNoise(sampling)


class _SharedNoise(NamedTuple):
    sampling: Sampling

    def draft(self, logits: Logits, position: int, recent: Sequence[int]) -> Expansion | None:
        candidates = pick_and_rank(logits, self.sampling, position)
        return Expansion(candidates) if candidates else None

    def verify(self, logits: Logits, position: int, draw: Draw | None) -> int | None:
        return pick_token(logits, self.sampling, position)


class _Rejection(NamedTuple):
    sampling: Sampling

    def draft(self, logits: Logits, position: int, recent: Sequence[int]) -> Expansion | None:
        if not np.isfinite(logits.max()):
            return None
        probs, uncut = rejection.draft_probs(logits, self.sampling)
        # Each node has random numbers of its own: those of another one may have decided that it is expanded.
        draw = rejection.draw_from(probs, ("draft", self.sampling.seed, position, *recent))
        return Expansion(rejection.after_draw(uncut, draw.token), draw)

    def verify(self, logits: Logits, position: int, draw: Draw | None) -> int | None:
        if not np.isfinite(logits.max()):
            return None
        probs, key = rejection.target_probs(logits, self.sampling), ("target", self.sampling.seed, position)
        # For a token without a draw, such as an n-gram's, q is one-hot. The rule then comes to a plain sample.
        return rejection.keep_or_replace(probs, draw, key) if draw else rejection.choose(probs, key)
