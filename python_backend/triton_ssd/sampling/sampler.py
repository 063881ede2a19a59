"""Picks a token from one row of logits. Draft and target both use this, so they cannot drift apart."""

from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_ssd.sampling.acceptance import CHILDREN, LEAST_RIVAL, Candidates
from triton_ssd.sampling.noise import gumbel_noise
from triton_ssd.sampling.settings import Sampling

Logits = NDArray[np.floating[Any]]

# A token this far below the best is under one in a million as likely, and not worth ranking.
_RANKING_RANGE = 14.0


def pick_token(logits: Logits, sampling: Sampling, position: int) -> int | None:
    """The token at absolute `position`, or None if the row has a NaN or allows no token."""
    best = int(logits.argmax())  # argmax finds a NaN first
    if not np.isfinite(logits[best]):
        return None
    if sampling.greedy:
        return best
    scores = _noisy(logits, sampling, position)
    if not sampling.cuts:
        return int(scores.argmax())
    allowed = allowed_tokens(logits, sampling)
    return int(allowed[scores[allowed].argmax()])


def allowed_tokens(logits: Logits, sampling: Sampling) -> NDArray[np.intp]:
    """The token ids that survive top-k, then top-p, then min-p."""
    tokens = np.arange(len(logits))
    if 0 < sampling.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k])
    if sampling.top_p < 1:
        tokens = tokens[_nucleus(tempered(logits[tokens], sampling), sampling.top_p)]
    return tokens[logits[tokens] >= float(logits.max()) - sampling.min_p_margin] if sampling.min_p else tokens


def tempered(logits: Logits, sampling: Sampling) -> Logits:
    """The probabilities at the request's temperature, in float64."""
    with np.errstate(over="ignore"):  # to minus infinity, at a tiny temperature
        return _softmax((logits.astype(np.float64) - logits.max()) / sampling.temperature)


def rank_tokens(logits: Logits, sampling: Sampling, position: int, picked: int) -> Candidates:
    """The draft's belief that the target will pick `picked`, and each of the next best.

    A token that outscores the pick has been cut. For the others it ignores the cuts, as the target's fall elsewhere.
    """
    scores = logits if sampling.greedy else _noisy(logits, sampling, position)
    tokens = np.flatnonzero(scores >= scores[picked] - _RANKING_RANGE)
    tokens = tokens[scores[tokens] <= scores[picked]]
    beliefs = _softmax(scores[tokens] - scores[picked])
    best = np.flatnonzero(beliefs >= LEAST_RIVAL)
    best = best[np.argsort(-beliefs[best], kind="stable")][:CHILDREN]
    ranked = {picked: float(beliefs.max())} | dict(zip(tokens[best].tolist(), beliefs[best].tolist(), strict=True))
    return dict(islice(ranked.items(), CHILDREN))


def _noisy(logits: Logits, sampling: Sampling, position: int) -> Logits:
    # T * (logits / T + G): the same order, and no overflow at a tiny temperature.
    return logits + sampling.temperature * gumbel_noise(sampling.seed, position, len(logits))


def _nucleus(probabilities: Logits, top_p: float) -> NDArray[np.intp]:
    # The tokens left out here hold less than 1 - top_p between them, so the sort can skip them.
    likely = np.flatnonzero(probabilities >= 0.5 * (1 - top_p) / len(probabilities))
    order = likely[np.argsort(-probabilities[likely], kind="stable")]
    return order[: np.searchsorted(np.cumsum(probabilities[order]), top_p) + 1]


def _softmax(scores: Logits) -> Logits:
    """Of scores whose maximum is 0."""
    weights: Logits = np.exp(scores)
    weights /= weights.sum()
    return weights
