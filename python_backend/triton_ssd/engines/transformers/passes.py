"""Calls a model of Transformers on a cache, in a way that suits the model."""

import inspect
import time
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache

from triton_ssd.engines.chunks import chunks
from triton_ssd.sampling.sampler import Logits
from triton_ssd.speculation.paths import MAX_LOOKAHEAD

# Rows that are not recorded go through a scan, which pads them to a chunk of up to 256. So a few are better recorded.
_FEW_ROWS = 2


class Method(NamedTuple):
    undoes: bool  # Its cache can go back to each of the last rows of a pass, if it is told to record them.
    records_all: bool = False  # Only recorded rows start from the cache's state, and each of them takes a copy of it.
    widest: int | None = None  # the most rows in a pass


# The fastest is first. In Transformers 5.27, Mamba, Falcon-Mamba and Jamba need the second, Zaya the third and Zamba
# the last.
METHODS = (
    Method(undoes=True),
    Method(undoes=True, records_all=True, widest=MAX_LOOKAHEAD + 1),
    Method(undoes=False),
    Method(undoes=False, widest=1),
)


class Passes:
    def __init__(self, model: Any, is_plain: bool, method: Method) -> None:
        """A plain model has only full attention."""
        self.model, self.is_plain, self.method = model, is_plain, method
        self.seconds = 0.0  # the total time spent in the model itself
        parameters = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"  # as in Transformers 4
        self._trims_logits = "logits_to_keep" in parameters
        # Left to itself, Bamba starts every pass at position 0. Some plain models count in their own way.
        self._needs_positions = "position_ids" in parameters and not is_plain

    def new_cache(self) -> Any:
        """Given no config, a cache has only layers of full attention, which keep every position."""
        return DynamicCache() if self.is_plain else DynamicCache(config=self.model.config)

    def spans(self, start: int, end: int, stops: Iterable[int] = ()) -> list[tuple[int, int]]:
        """The passes that take a cache from one length to another, and that also end at each stop on the way."""
        ends = sorted({stop for stop in (*stops, end) if start < stop <= end})
        spans: list[slice] = []
        for first, last in pairwise([start, *ends]):
            spans += chunks(first, last, self.method.widest if first else None)  # An empty cache has no state to lose.
        return [(span.start, span.stop) for span in spans]

    def recorded_rows(self, start: int, rows: int, undoable: int) -> int:
        """How many rows of a pass from that length to record, if the last `undoable` may have to be taken back."""
        if not self.method.undoes:
            return 0
        records_all = self.method.records_all or rows - undoable <= _FEW_ROWS
        return rows if start and records_all else undoable

    def run_in_spans(self, cache: Any, start: int, rows: list[list[int]], undoable: int = 0) -> Logits:
        parts = []
        for begin, end in self.spans(start, start + len(rows[0])):
            recorded = self.recorded_rows(begin, end - begin, undoable)
            span = [row[begin - start : end - start] for row in rows]
            parts.append(self.run(cache, begin, span, end - begin, recorded))
        return np.concatenate(parts, axis=1)

    def run(
        self, cache: Any, start: int, rows: list[list[int]], count: int, recorded: int = 0, last_position: int = 0
    ) -> Logits:
        """[row, the last `count` positions, vocabulary]. The cache holds `start` tokens, or is None."""
        if self.method.undoes and hasattr(cache, "activate_past_recording"):  # Transformers 4 has no such thing.
            cache.activate_past_recording(recurrent_states_to_keep=recorded)
        options = {self._cache_argument: cache, "use_cache": cache is not None}
        if self._trims_logits:
            options["logits_to_keep"] = count or 1
        if last_position or (self._needs_positions and start):
            positions = [*range(start, start + len(rows[0]))]
            positions[-1] = last_position or positions[-1]
            options["position_ids"] = torch.tensor([positions] * len(rows), device=self.model.device)
        started = time.perf_counter()
        output = self.model(torch.tensor(rows, device=self.model.device), **options)
        logits: Logits = output.logits[:, output.logits.shape[1] - count :].float().cpu().numpy()
        self.seconds += time.perf_counter() - started
        return logits
