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


class DeviceProcessor:
    def __init__(self, queue: Queue, logits: torch.Tensor, rows: Sequence[tuple[LogitsProcessor, Tokens]]) -> None:
        """Each row of `logits` has its sequence's processor, and a suffix."""
        self._queue, self._logits, self._rows = queue, logits, rows
        self._uses: torch.Tensor | None = None
        settings = [processor.settings for processor, _ in rows]
        if any(processors.penalises for processors in settings):
            cells, uses = self._upload([processor.uses(suffix) for processor, suffix in rows])
            self._uses = torch.full_like(logits, UNSEEN).put_(cells, uses)
            penalties = [(each.repetition_penalty, each.presence_penalty, each.frequency_penalty) for each in settings]
            self._penalties = queue.upload(np.array(penalties, np.float32)).split(1, dim=1)

    def apply(self) -> None:
        logits, uses = self._logits, self._uses
        cells, biases = self._upload([processor.biases(suffix) for processor, suffix in self._rows])
        logits.view(-1).index_add_(0, cells, biases)
        if uses is not None:
            repetition, presence, frequency = self._penalties
            seen = torch.where(logits < 0, logits * repetition, logits / repetition)
            torch.where(uses == UNSEEN, logits, seen - frequency * uses - presence * (uses > 0), out=logits)
        self._mask()

    def _mask(self) -> None:
        masks = [processor.allowed(suffix) for processor, suffix in self._rows]
        if allowed := {row: mask for row, mask in enumerate(masks) if mask is not None}:
            rows, banned = self._queue.upload(np.array([*allowed])), self._queue.upload(~np.stack([*allowed.values()]))
            self._logits.index_copy_(0, rows, self._logits.index_select(0, rows).masked_fill_(banned, -torch.inf))

    def _upload(self, rows: Sequence[tuple[NDArray[np.intp], NDArray[Any]]]) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's tokens and values, as cells of the flattened logits."""
        cells = np.concatenate([row * self._logits.shape[1] + tokens for row, (tokens, _) in enumerate(rows)])
        values = np.concatenate([values for _, values in rows]).astype(np.float32)
        return self._queue.upload(cells), self._queue.upload(values)
