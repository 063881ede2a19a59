"""Log-probabilities, worked out where the logits are, so that only a few numbers of each row travel."""

from typing import Any

import torch
from numpy.typing import NDArray

from triton_ssd.sampling.settings import MAX_LOGPROBS
from triton_ssd.speculation.messages import Logprobs


def pack_logprobs(logits: torch.Tensor, picked: torch.Tensor) -> torch.Tensor:
    """Packs each row as `Logprobs.of_row` reads it. The logits must be the model's own, before any processor."""
    values = logits.log_softmax(dim=1)
    top = values.topk(min(MAX_LOGPROBS, values.shape[1]))
    pairs = torch.stack([top.indices.to(values.dtype), top.values], dim=2).flatten(1)
    return torch.cat([values.gather(1, picked.long().clamp(min=0)[:, None]), pairs], dim=1)


def read_logprobs(row: NDArray[Any], count: int | None) -> Logprobs:
    return Logprobs.of_row(row[: 1 + 2 * (count or 0)].tolist())
