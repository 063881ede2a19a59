"""`sampling/sampler.py` for many rows at once, in fixed shapes, with no wait for the host."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from triton_ssd.engines.native.cuda.cut import find_floors
from triton_ssd.engines.native.cuda.queue import Queue
from triton_ssd.engines.native.cuda.scores import STRIP, Scores, score
from triton_ssd.sampling.acceptance import CHILDREN, LEAST_CANDIDATE, Candidates
from triton_ssd.sampling.settings import Sampling

NO_TOKEN = -1

_LEAST, _MOST = 1e-30, 1e30  # Within these, float32 neither overflows nor vanishes, and beyond them no pick changes.


class DeviceSampler:
    """A row of `results` has the picked token, its candidates, and then their probabilities. Ids fit a float32."""

    def __init__(self, queue: Queue, max_rows: int) -> None:
        self._queue = queue
        self._floats = torch.zeros(4, max_rows, device=queue.device)  # as `_floats` gives them
        self._integers = torch.zeros(2, max_rows, dtype=torch.int64, device=queue.device)  # seeds and positions
        self.positions = self._integers[1]
        self.results = torch.zeros(max_rows, 1 + 2 * CHILDREN, device=queue.device)

    def prepare(self, samplings: Sequence[Sampling], positions: Sequence[int]) -> None:
        floats, integers = np.zeros(self._floats.shape, np.float32), np.zeros(self._integers.shape, np.uint64)
        floats.T[: len(samplings)] = [_floats(sampling) for sampling in samplings]
        integers[:, : len(samplings)] = np.array([[each.seed for each in samplings], positions], np.uint64)
        self._queue.write(floats, self._floats)
        self._queue.write(integers.view(np.int64), self._integers)

    def pick(self, logits: torch.Tensor, cuts: bool, wants_candidates: bool) -> None:
        rows = len(logits)
        (temperatures, *limits), (seeds, positions) = self._floats[:, :rows], self._integers[:, :rows]
        floors = find_floors(logits, temperatures, *limits) if cuts else None
        scores = score(logits, temperatures, seeds, positions, floors)
        best, strip = scores.best.max(dim=1, keepdim=True)
        self.results[:rows, :1] = scores.tokens.gather(1, strip).where(best.isfinite(), NO_TOKEN)
        if wants_candidates:
            self.results[:rows, 1:] = _rank(scores, self.results[:rows, :1], best)


def read_candidates(results: NDArray[Any]) -> Candidates:
    tokens, probs = results[1:].reshape(2, -1).tolist()
    return {int(token): prob for token, prob in zip(tokens, probs, strict=True) if prob > 0}


def device_temperature(sampling: Sampling) -> float:
    return _floats(sampling)[0]


def _floats(sampling: Sampling) -> tuple[float, float, float, float]:
    """Temperature, top-k, top-p and min-p's margin, as `find_floors` takes them."""
    if sampling.greedy:
        return 0, 0, 0, math.inf
    temperature, top_p = (min(max(value, _LEAST), _MOST) for value in (sampling.temperature, sampling.top_p))
    margin = sampling.min_p_margin if sampling.min_p_margin < _MOST else math.inf
    return temperature, sampling.top_k, top_p if top_p < 1 else 0, margin


def _rank(scores: Scores, picked: torch.Tensor, best: torch.Tensor) -> torch.Tensor:
    """The ranking of `pick_and_rank`, on the device. The best tokens are in the strips with the highest peaks."""
    peaks, strips = scores.peaks.topk(CHILDREN)
    top, places = scores.noisy.gather(1, strips[..., None].expand(-1, -1, STRIP)).flatten(1).topk(CHILDREN)
    tokens = strips.gather(1, places // STRIP) * STRIP + places % STRIP
    weights = (top - best).exp()
    total = ((scores.peaks - best).exp() * scores.sums).sum(1, keepdim=True)
    rest = (total - weights.sum(1, keepdim=True)).where(peaks[:, :1] <= best, 0).clamp(min=0)  # unknown after a cut
    others, places = weights.where((top <= best) & (tokens != picked), 0).topk(CHILDREN - 1)
    first = 1 / (1 + others.sum(1, keepdim=True) + rest)  # the probability of the picked token
    others *= first
    return torch.cat([picked, tokens.gather(1, places), first, others.where(others >= LEAST_CANDIDATE, 0)], 1)
