"""`sampling/processor.py` for rows of logits on the device.

It runs between two graphs, and only for requests that ask for it. The host queues it while the pass still runs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from triton_ssd.engines.native.cuda.queue import Queue
from triton_ssd.sampling.processor import UNSEEN, LogitsProcessor
from triton_ssd.speculation.paths import Tokens


def process_logits(queue: Queue, logits: torch.Tensor, rows: Sequence[tuple[LogitsProcessor, Tokens]]) -> None:
    """Apply biases, penalties and masks in place. Each row of `logits` has its sequence's processor, and a suffix."""

    def upload(by_row: Sequence[tuple[NDArray[np.intp], NDArray[Any]]]) -> tuple[torch.Tensor, torch.Tensor]:
        cells = np.concatenate([row * logits.shape[1] + tokens for row, (tokens, _) in enumerate(by_row)])
        values = np.concatenate([values for _, values in by_row]).astype(np.float32)
        return queue.upload(cells), queue.upload(values)

    cells, biases = upload([processor.biases(suffix) for processor, suffix in rows])
    logits.view(-1).index_add_(0, cells, biases)

    settings = [processor.settings for processor, _ in rows]
    if any(each.penalises for each in settings):
        cells, counts = upload([processor.uses(suffix) for processor, suffix in rows])
        uses = torch.full_like(logits, UNSEEN).put_(cells, counts)
        penalties = [(each.repetition_penalty, each.presence_penalty, each.frequency_penalty) for each in settings]
        repetition, presence, frequency = queue.upload(np.array(penalties, np.float32)).split(1, dim=1)
        seen = torch.where(logits < 0, logits * repetition, logits / repetition)
        torch.where(uses == UNSEEN, logits, seen - frequency * uses - presence * (uses > 0), out=logits)

    masks = [processor.allowed(suffix) for processor, suffix in rows]
    allowed = {row: mask for row, mask in enumerate(masks) if mask is not None}
    if allowed:
        masked, banned = queue.upload(np.array([*allowed])), queue.upload(~np.stack([*allowed.values()]))
        logits.index_copy_(0, masked, logits.index_select(0, masked).masked_fill_(banned, -torch.inf))
