"""How draft and target each pick a token from a row of shaped logits, so that the two often agree."""

from typing import NamedTuple, Protocol

import numpy as np

from triton_ssd.sampling import rejection
from triton_ssd.sampling.acceptance import Draw
from triton_ssd.sampling.sampler import Logits, pick_token, rank_tokens
from triton_ssd.sampling.settings import Sampling


class Drafted(NamedTuple):
    token: int
    candidates: dict[int, float]  # if any were asked for
    draw: Draw | None = None


class Rule(Protocol):
    """Both methods give None for a row that has a NaN or allows no token."""

    def draft(self, logits: Logits, position: int, origin: tuple[int, ...], top_n: int) -> Drafted | None:
        """`origin` tells this proposal from every other one of the sequence."""

    def verify(self, logits: Logits, position: int, draw: Draw | None) -> int | None:
        """The target's token."""


def rule_for(sampling: Sampling) -> Rule:
    return _Rejection(sampling) if sampling.rejects else _SharedNoise(sampling)


class _SharedNoise(NamedTuple):
    sampling: Sampling

    def draft(self, logits: Logits, position: int, origin: tuple[int, ...], top_n: int) -> Drafted | None:
        if (token := pick_token(logits, self.sampling, position)) is None:
            return None
        return Drafted(token, rank_tokens(logits, self.sampling, position, token, top_n) if top_n else {})

    def verify(self, logits: Logits, position: int, draw: Draw | None) -> int | None:
        return pick_token(logits, self.sampling, position)


class _Rejection(NamedTuple):
    sampling: Sampling

    def draft(self, logits: Logits, position: int, origin: tuple[int, ...], top_n: int) -> Drafted | None:
        """The candidates do not depend on the token that is drawn, and always hold it."""
        if not np.isfinite(logits.max()):
            return None
        # Saguaro pays only through branches, and a single candidate is no list of outcomes.
        saguaro_c = self.sampling.saguaro_c if top_n > 1 else 1.0
        chances, beliefs = rejection.draft_chances(logits, self.sampling, saguaro_c)
        # Each proposal has random numbers of its own: those of an earlier one decided which branches there are.
        draw = rejection.draw_from(chances, ("draft", self.sampling.seed, position, *origin))
        return Drafted(draw.token, beliefs if top_n else {}, draw)

    def verify(self, logits: Logits, position: int, draw: Draw | None) -> int | None:
        if not np.isfinite(logits.max()):
            return None
        chances, key = rejection.target_chances(logits, self.sampling), ("target", self.sampling.seed, position)
        # For a token without a draw, such as an n-gram's, q is one-hot. The rule then comes to a plain sample.
        return rejection.keep_or_replace(chances, draw, key) if draw else rejection.choose(chances, key)
