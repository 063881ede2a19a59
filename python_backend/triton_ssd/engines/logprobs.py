"""Log-probabilities, worked out where the logits are, so that only a few numbers of each row travel."""

from typing import Any

import torch
from numpy.typing import NDArray

from triton_ssd.sampling.settings import MAX_LOGPROBS
from triton_ssd.speculation.messages import Logprobs


def pack_logprobs(logits: torch.Tensor, picked: torch.Tensor) -> torch.Tensor:
    """[row]: that of the picked token, the likeliest tokens, and theirs. The logits are as the model gave them."""
    values = logits.log_softmax(dim=1)
    top = values.topk(min(MAX_LOGPROBS, values.shape[1]))
    return torch.cat([values.gather(1, picked.long().clamp(min=0)[:, None]), top.indices, top.values], dim=1)


def read_logprobs(row: NDArray[Any], count: int | None) -> Logprobs:
    tokens, values = row[1:].reshape(2, -1)[:, : count or 0]
    return Logprobs(float(row[0]), tuple(zip(map(int, tokens), values.tolist(), strict=True)))
