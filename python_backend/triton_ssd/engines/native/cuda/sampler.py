"""`sampling/sampler.py` for many rows at once, in fixed shapes, with no word from the host."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from triton_ssd.engines.native.cuda.queue import Queue
from triton_ssd.engines.native.cuda.scores import STRIP, Cut, Scores, score
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import Candidates

TOP_N = 16
NO_TOKEN = -1

_ROWS_AT_ONCE = 64  # bounds the temporaries, each as large as the rows' logits
_TEMPERATURES = (1e-30, 1e30)  # Within these, float32 neither overflows nor vanishes, and beyond them no pick changes.


class _Settings(NamedTuple):
    temperatures: torch.Tensor
    top_ps: torch.Tensor
    margins: torch.Tensor
    top_ks: torch.Tensor
    seeds: torch.Tensor
    positions: torch.Tensor


class DeviceSampler:
    """A row of `results` is the picked token, its probability, TOP_N tokens and theirs. Token ids fit a float32."""

    def __init__(self, queue: Queue, max_rows: int) -> None:
        self._queue = queue
        self._floats = torch.zeros(3, max_rows, device=queue.device)
        self._integers = torch.ones(3, max_rows, dtype=torch.int64, device=queue.device)
        self.results = torch.zeros(max_rows, 2 + 2 * TOP_N, device=queue.device)

    def prepare(self, samplings: Sequence[Sampling], positions: Sequence[int]) -> None:
        floats, integers = np.zeros(self._floats.shape, np.float32), np.ones(self._integers.shape, np.uint64)
        floats.T[: len(samplings)] = [_floats(sampling) for sampling in samplings]
        integers[:, : len(samplings)] = np.array(
            [[each.top_k or 2**31 for each in samplings], [each.seed for each in samplings], positions], np.uint64
        )
        self._queue.write(floats, self._floats)
        self._queue.write(integers.view(np.int64), self._integers)

    def pick(self, logits: torch.Tensor, cuts: bool, ranks: bool) -> None:
        """Fill `results` for the prepared rows, and move them on by one position."""
        for start in range(0, len(logits), _ROWS_AT_ONCE):
            rows = slice(start, min(start + _ROWS_AT_ONCE, len(logits)))
            settings = _Settings(*self._floats[:, rows], *self._integers[:, rows])
            cut = _find_cut(logits[rows], settings) if cuts else None
            scores = score(logits[rows], settings.temperatures, settings.seeds, settings.positions, cut)
            best, strip = scores.best.max(dim=1, keepdim=True)
            self.results[rows, :1] = scores.tokens.gather(1, strip).where(best.isfinite(), NO_TOKEN)
            if ranks:
                self.results[rows, 1:] = _rank(scores, best)
            settings.positions.add_(1)


def read_candidates(results: NDArray[Any], count: int) -> list[Candidates]:
    """Of some rows of `results`."""
    count = min(count, TOP_N)
    tokens = results[:, [*range(2, 2 + count), 0]].astype(np.int64).tolist()
    beliefs = results[:, [*range(2 + TOP_N, 2 + TOP_N + count), 1]].tolist()
    return [dict(zip(*pair, strict=True)) for pair in zip(tokens, beliefs, strict=True)]


def _floats(sampling: Sampling) -> tuple[float, float, float]:
    temperature = sampling.temperature and min(max(sampling.temperature, _TEMPERATURES[0]), _TEMPERATURES[1])
    top_p = sampling.top_p if sampling.top_p < 1 else math.inf  # A sum can round up to 1 before its end.
    return temperature, top_p, sampling.min_p_margin if sampling.min_p_margin < 1e38 else math.inf


def _find_cut(logits: torch.Tensor, settings: _Settings) -> Cut:
    ranked, order = logits.sort(dim=1, descending=True, stable=True)
    below_best = ranked - ranked[:, :1]
    in_top_k = ranked >= ranked.gather(1, settings.top_ks[:, None].clamp(max=logits.shape[1]) - 1)
    masses = (below_best / settings.temperatures[:, None].clamp(min=_TEMPERATURES[0])).exp().mul(in_top_k).cumsum(1)
    nucleus = (masses < settings.top_ps[:, None] * masses[:, -1:]).sum(1, keepdim=True)
    others = (in_top_k & (below_best >= -settings.margins[:, None])).sum(1, keepdim=True) - 1
    last = torch.minimum(nucleus, others).clamp(min=0)
    return Cut(ranked.gather(1, last), order.gather(1, last))


def _rank(scores: Scores, picked: torch.Tensor) -> torch.Tensor:
    """The best tokens are in the strips with the highest peaks."""
    peaks, strips = scores.peaks.topk(TOP_N)
    top, places = scores.noisy.gather(1, strips[..., None].expand(-1, -1, STRIP)).flatten(1).topk(TOP_N)
    tokens = strips.gather(1, places // STRIP) * STRIP + places % STRIP
    total = ((scores.peaks - peaks[:, :1]).exp() * scores.sums).sum(1, keepdim=True)
    beliefs = (torch.cat([picked, top], 1) - peaks[:, :1]).exp() / total
    return torch.cat([beliefs[:, :1], tokens, beliefs[:, 1:]], 1)
