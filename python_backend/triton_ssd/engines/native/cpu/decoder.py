"""The native decoder on a CPU."""

import time
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from triton_ssd.engines.chunks import chunks
from triton_ssd.engines.local.decoder import SPAN, UNLISTED, Query
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cpu.jit import Ints
from triton_ssd.engines.native.cpu.model import CpuModel
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.decoder import PagedDecoder
from triton_ssd.engines.native.kv import PagedContext
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.engines.native.rows import RowPlan, plan_rows
from triton_ssd.sampling.sampler import Logits


class CpuDecoder(PagedDecoder):
    def __init__(self, arch: Architecture, model: CpuModel, pool: SlotPool) -> None:
        super().__init__(arch, pool)
        self._model = model

    def logits(self, queries: Sequence[Query[PagedContext]]) -> list[Logits]:
        plan = plan_rows(queries)
        if plan.copies:
            self._model.copy_states(plan.copies)
        wanted = sorted({row for answer in plan.answers for row in answer})
        logits = self._run(plan, Rows.of(plan, wanted, self.pool.places), _listed_spans(queries))
        answers = [logits[_as_slice([bisect_left(wanted, row) for row in answer])] for answer in plan.answers]
        for query, own in zip(queries, answers, strict=True):
            if query.shortlist is not None and query.count:  # So its logits do not depend on the others' shortlists.
                own.reshape(query.count, -1, SPAN)[:, ~query.shortlist] = UNLISTED
        return [own[:, : self.vocab_size] for own in answers]

    def _run(self, plan: RowPlan, rows: Rows, spans: Ints | None) -> Logits:
        started = time.perf_counter()
        passes = chunks(0, len(rows.tokens), self._model.max_rows)
        results = [self._model.run(rows.part(plan, each.start, each.stop), spans) for each in passes]
        logits = results[0] if len(results) == 1 else np.concatenate(results)
        self.pass_seconds += time.perf_counter() - started
        return logits


def _listed_spans(queries: Sequence[Query[PagedContext]]) -> Ints | None:
    lists = [query.shortlist for query in queries if query.count]
    listed = [each for each in lists if each is not None]
    return np.flatnonzero(np.any(listed, axis=0)).astype(np.int32) if len(listed) == len(lists) else None


def _as_slice(places: list[int]) -> slice | list[int]:
    """Adjacent rows become a slice, which saves copying their logits."""
    start = places[0] if places else 0
    return slice(start, start + len(places)) if places == [*range(start, start + len(places))] else places
