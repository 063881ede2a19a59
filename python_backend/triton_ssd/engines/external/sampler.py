"""Picks tokens from an engine's logits where they are, with the native engine's sampler."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from triton_ssd.engines.logprobs import pack_logprobs, read_logprobs
from triton_ssd.engines.native.cuda.processor import process_logits
from triton_ssd.engines.native.cuda.queue import Queue
from triton_ssd.engines.native.cuda.sampler import NO_TOKEN, DeviceSampler, read_candidates
from triton_ssd.sampling.acceptance import Candidates
from triton_ssd.sampling.processor import LogitsProcessor
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import Logprobs
from triton_ssd.speculation.paths import Tokens


class Row(NamedTuple):
    number: int  # its index in the logits
    position: int
    sampling: Sampling
    processor: LogitsProcessor
    suffix: Tokens  # the drafted tokens between the committed ones and this row
    wants_candidates: bool


class Pick(NamedTuple):
    token: int
    logprobs: Logprobs | None
    candidates: Candidates | None


class RowSampler:
    """It never activates its queue, so its kernels run on the engine's own CUDA stream, right after the pass."""

    def __init__(self, device: torch.device, vocab_size: int, max_rows: int) -> None:
        self._queue, self._vocab_size = Queue(device), vocab_size
        self._sampler = DeviceSampler(self._queue, max_rows)

    def pick(self, logits: torch.Tensor, rows: Sequence[Row]) -> list[Pick | None]:
        """A row that has a NaN or allows no token gets None."""
        if not rows:
            return []
        processed = self._copy(logits, rows)
        if any(row.processor.changes(row.suffix) for row in rows):
            process_logits(self._queue, processed, [(row.processor, row.suffix) for row in rows])
        self._sampler.prepare([row.sampling for row in rows], [row.position for row in rows])
        self._sampler.pick(processed, any(row.sampling.cuts for row in rows), any(row.wants_candidates for row in rows))
        results = self._sampler.results[: len(rows)].cpu().numpy()
        tokens = results[:, 0].astype(int).tolist()
        logprobs = self._logprobs(logits, rows, tokens)
        picks: list[Pick | None] = []
        for place, (row, token) in enumerate(zip(rows, tokens, strict=True)):
            candidates = read_candidates(results[place]) if row.wants_candidates and token != NO_TOKEN else None
            picks.append(None if token == NO_TOKEN else Pick(token, logprobs.get(place), candidates))
        return picks

    def _copy(self, logits: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
        """[row, vocabulary], without the padding that tensor parallelism may add."""
        indices = self._queue.upload(np.array([row.number for row in rows]))
        return logits[:, : self._vocab_size].index_select(0, indices).float()

    def _logprobs(self, logits: torch.Tensor, rows: Sequence[Row], tokens: list[int]) -> dict[int, Logprobs]:
        counts = {place: row.sampling.logprobs for place, row in enumerate(rows) if row.sampling.logprobs is not None}
        if not counts:
            return {}
        picked = self._queue.upload(np.array([tokens[place] for place in counts]))
        packed = pack_logprobs(self._copy(logits, [rows[place] for place in counts]), picked).cpu().numpy()
        return {place: read_logprobs(row, count) for (place, count), row in zip(counts.items(), packed, strict=True)}
