"""The native decoder on a CPU: turns queries into the rows of one pass over the paged KV store."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.decoder import Query
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.kv import PagedContext, PagedDecoder
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.engines.native.rows import Rows
from triton_ssd.sampling.sampler import Logits


class Model(Protocol):
    max_rows: int

    def run(self, rows: Rows, borrow: bool) -> NDArray[np.float32]:
        """Store the rows' KV, and return [len(rows.wanted), vocabulary] logits."""


class NativeDecoder(PagedDecoder):
    def __init__(self, shape: Architecture, model: Model, pool: SlotPool) -> None:
        super().__init__(shape, pool)
        self._model = model

    def logits(self, queries: Sequence[Query[PagedContext]], borrow: bool) -> list[Logits]:
        rows, answers = _plan(queries)
        step, started = self._model.max_rows, time.perf_counter()
        if len(rows.tokens) <= step:
            logits = self._model.run(rows, borrow)
        else:
            parts = (rows.part(start, start + step) for start in range(0, len(rows.tokens), step))
            logits = np.concatenate([self._model.run(part, borrow) for part in parts])
        self.pass_seconds += time.perf_counter() - started
        return [logits[answer] for answer in answers]


def _plan(queries: Sequence[Query[PagedContext]]) -> tuple[Rows, list[slice | list[int]]]:
    """The rows to run, and for each query the rows of logits that answer it."""
    slots = np.zeros((len(queries), max(query.length for query in queries)), np.int32)
    rows: list[tuple[int, int, int]] = []
    row_of_slot: dict[int, int] = {}
    answers = []
    for path, query in enumerate(queries):
        suffix, old = query.context.place(query.suffix)
        committed = len(query.context.tokens)
        slots[path, :committed], slots[path, committed : query.length] = query.context.prefix, suffix
        start = min(old, query.length - query.count)  # Logits are not stored, so a wanted row runs again.
        needed = slots[path, start : query.length].tolist()
        for position, (slot, token) in enumerate(zip(needed, query.tokens_from(start), strict=True), start):
            if row_of_slot.setdefault(slot, len(rows)) == len(rows):
                rows.append((token, position, path))
        answers.append([row_of_slot[slot] for slot in needed[len(needed) - query.count :]])
    tokens, positions, paths = np.array(rows, np.int32).T.copy()
    first_paths: dict[PagedContext, int] = {}
    sequences = [first_paths.setdefault(query.context, path) for path, query in enumerate(queries)]
    wanted = sorted({row for answer in answers for row in answer})
    places = [_as_slice([bisect_left(wanted, row) for row in answer]) for answer in answers]
    return Rows(tokens, positions, paths, slots, np.array(sequences, np.int32), np.array(wanted, np.int32)), places


def _as_slice(places: list[int]) -> slice | list[int]:
    """If they are adjacent, which saves copying their logits."""
    start = places[0] if places else 0
    return slice(start, start + len(places)) if places == [*range(start, start + len(places))] else places
