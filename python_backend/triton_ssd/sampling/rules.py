"""The two acceptance rules: how draft and target each pick a token from a row of logits, so that they often agree.

Under *shared noise*, the default, both take the best token after adding the same noise. See `noise.py`.

Under the classical *rejection* rule, the draft draws x from q. The target keeps x with probability min(1, p(x) / q(x)),
and otherwise draws from the residual max(p - q, 0). That is an exact sample from p for any q, since
min(p, q) + max(p - q, 0) = p. Saguaro sampling (Kumar, Dao and May, arXiv 2603.03251) is a choice of q.
"""

import random
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_ssd.sampling.acceptance import CHILDREN, Candidates, Draw, Expansion
from triton_ssd.sampling.sampler import Logits, allowed_tokens, pick_and_rank, pick_token, tempered
from triton_ssd.sampling.settings import Sampling

Key = tuple[str | int, ...]  # names one random number

TOP_N = 32  # The draft draws from this many tokens, so that all of q can be sent to the target.
# The paper scales as many tokens as a position has predicted outcomes. That varies here, so a usual number is fixed.
SAGUARO_TOKENS = 3


class Rule(NamedTuple):
    """A request's rule. Both methods give None for a row that has a NaN or allows no token."""

    sampling: Sampling

    def draft(self, logits: Logits, position: int, recent: Sequence[int]) -> Expansion | None:
        """The `recent` tokens tell this node from every other one at its position."""
        if not self.sampling.rejects:
            candidates = pick_and_rank(logits, self.sampling, position)
            return Expansion(candidates) if candidates else None
        if not np.isfinite(logits.max()):
            return None
        probs, uncut = draft_probs(logits, self.sampling)
        # Each node has random numbers of its own: those of another one may have decided that it is expanded.
        draw = draw_from(probs, ("draft", self.sampling.seed, position, *recent))
        return Expansion(after_draw(uncut, draw.token), draw)

    def verify(self, logits: Logits, position: int, draw: Draw | None) -> int | None:
        if not self.sampling.rejects:
            return pick_token(logits, self.sampling, position)
        if not np.isfinite(logits.max()):
            return None
        probs = target_probs(logits, self.sampling)
        key = "target", self.sampling.seed, position
        # For a token without a draw, such as lookup's, q is one-hot. The rule then comes to a plain sample.
        return keep_or_replace(probs, draw, key) if draw else choose(probs, key)


def target_probs(logits: Logits, sampling: Sampling) -> Logits:
    """p, for every token id."""
    allowed = allowed_tokens(logits, sampling) if sampling.cuts else slice(None)
    probs = np.zeros(len(logits))
    probs[allowed] = tempered(logits[allowed], sampling)
    return probs


def draft_probs(logits: Logits, sampling: Sampling) -> tuple[dict[int, float], dict[int, float]]:
    """q, and the draft's distribution without the cuts and Saguaro, which predicts the target's token.

    Saguaro scales q down on the likeliest tokens. That moves the residual onto them, which are the predicted outcomes.
    """
    tokens = np.argpartition(logits, -min(TOP_N, len(logits)))[-TOP_N:]
    tokens = tokens[np.argsort(-logits[tokens], kind="stable")]
    probs = target_probs(logits[tokens], sampling)
    probs[:SAGUARO_TOKENS] *= sampling.saguaro_c
    return _by_token(tokens, probs / probs.sum()), _by_token(tokens, tempered(logits[tokens], sampling))


def draw_from(probs: dict[int, float], key: Key) -> Draw:
    return Draw(list(probs)[choose(np.array(list(probs.values())), key)], probs)


def after_draw(uncut: dict[int, float], drawn: int) -> Candidates:
    """The drawn token gets the likeliest's probability, so that no score depends on the draw. Others share the rest."""
    best = max(uncut.values())
    others = {token: prob for token, prob in uncut.items() if token != drawn}
    share = (1 - best) / (sum(others.values()) or 1)
    return {drawn: best} | {token: share * prob for token, prob in islice(others.items(), CHILDREN - 1)}


def keep_or_replace(probs: Logits, draw: Draw, key: Key) -> int:
    """A sample from p that is the drawn token as often as any can be. q may have ids that p lacks."""
    known = {token: q for token, q in draw.probs.items() if 0 <= token < len(probs)}
    kept = min(1.0, probs[draw.token] / known[draw.token]) if draw.token in known else 0.0
    if choose(np.array([kept, 1 - kept]), (*key, "keep")) == 0:
        return draw.token
    residual = probs.copy()
    residual[list(known)] = np.maximum(residual[list(known)] - list(known.values()), 0)
    return choose(residual if residual.any() else probs, key)  # Rounding can reject where p equals q.


def choose(weights: Logits, key: Key) -> int:
    """An index, in proportion to its weight. The rule has no other randomness, and different keys are independent."""
    sums = weights.cumsum()
    return int(sums.searchsorted(random.Random(repr(key)).random() * sums[-1], side="right"))


def _by_token(tokens: NDArray[np.intp], probs: Logits) -> dict[int, float]:
    return {token: prob for token, prob in zip(tokens.tolist(), probs.tolist(), strict=True) if prob}
