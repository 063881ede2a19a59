"""Picks a token from one row of logits. Draft and target both use this, so they cannot drift apart."""

from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_ssd.sampling.acceptance import CHILDREN, LEAST_CANDIDATE, Candidates
from triton_ssd.sampling.noise import gumbel_noise
from triton_ssd.sampling.settings import Sampling

Logits = NDArray[np.floating[Any]]

# A token this far below the best is under one in a million as likely, and not worth ranking.
_RANKING_RANGE = 14.0
_CLEAR_LEAD = 1e-6  # A lead of this much in log-probability cannot be rounded to a tie.
_UNDERFLOW = -750.0  # Below this, exp is slow and gives 0. Tokens outside a draft's shortlist lie there.


def pick_token(logits: Logits, sampling: Sampling, position: int) -> int | None:
    """The token at absolute `position`, or None if the row has a NaN or allows no token."""
    return _pick(logits, _noisy(logits, sampling, position), sampling)


def pick_and_rank(logits: Logits, sampling: Sampling, position: int) -> Candidates | None:
    """The draft's pick and the next best tokens, each with the probability that the target picks it.

    A token that outscores the pick has been cut. For the others it ignores the cuts, as the target's fall elsewhere.
    """
    scores = _noisy(logits, sampling, position)
    picked = _pick(logits, scores, sampling)
    return None if picked is None else _rank(scores, picked)


def allowed_tokens(logits: Logits, sampling: Sampling) -> NDArray[np.intp]:
    """The token ids that survive top-k, then top-p, then min-p."""
    tokens = np.arange(len(logits))
    if 0 < sampling.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k])
    if sampling.top_p < 1:
        tokens = tokens[_nucleus(tempered(logits[tokens], sampling), sampling.top_p)]
    if sampling.min_p:
        tokens = tokens[logits[tokens] >= float(logits.max()) - sampling.min_p_margin]
    return tokens


def tempered(logits: Logits, sampling: Sampling) -> Logits:
    """The probabilities at the request's temperature, in float64."""
    with np.errstate(over="ignore"):  # to minus infinity, at a tiny temperature
        scores = (logits.astype(np.float64) - logits.max()) / sampling.temperature
    weights: Logits = np.exp(scores, out=np.zeros_like(scores), where=scores > _UNDERFLOW)
    weights /= weights.sum()
    return weights


def _noisy(logits: Logits, sampling: Sampling, position: int) -> Logits:
    if sampling.greedy:
        return logits
    # T * (logits / T + G): the same order, and no overflow at a tiny temperature.
    scores = sampling.temperature * gumbel_noise(sampling.seed, position, len(logits))
    scores += logits
    return scores


def _pick(logits: Logits, scores: Logits, sampling: Sampling) -> int | None:
    best = int(scores.argmax())  # argmax finds a NaN first
    if not np.isfinite(scores[best]):
        return None
    if not sampling.cuts or _survives_cuts(logits, sampling, best):
        return best
    allowed = allowed_tokens(logits, sampling)
    return int(allowed[scores[allowed].argmax()])


def _survives_cuts(logits: Logits, sampling: Sampling, token: int) -> bool:
    """A quick test, which most picks pass. No cut drops a token that is clearly likelier than all others."""
    return np.count_nonzero(logits >= float(logits[token]) - _CLEAR_LEAD * sampling.temperature) == 1


def _rank(scores: Logits, picked: int) -> Candidates:
    tokens = np.flatnonzero(scores >= scores[picked] - _RANKING_RANGE)
    gaps = scores.take(tokens) - scores[picked]
    if gaps.max() > 0:
        tokens, gaps = tokens[gaps <= 0], gaps[gaps <= 0]
    probs = np.exp(gaps)
    probs /= probs.sum()
    best = np.flatnonzero(probs >= LEAST_CANDIDATE)
    best = best[np.argsort(-probs[best], kind="stable")][:CHILDREN]
    ranked = {picked: float(probs.max())} | dict(zip(tokens[best].tolist(), probs[best].tolist(), strict=True))
    return dict(islice(ranked.items(), CHILDREN))


def _nucleus(probabilities: Logits, top_p: float) -> NDArray[np.intp]:
    # The tokens left out here hold less than 1 - top_p between them, so the sort can skip them.
    likely = np.flatnonzero(probabilities >= 0.5 * (1 - top_p) / len(probabilities))
    order = likely[np.argsort(-probabilities[likely], kind="stable")]
    return order[: np.searchsorted(np.cumsum(probabilities[order]), top_p) + 1]
