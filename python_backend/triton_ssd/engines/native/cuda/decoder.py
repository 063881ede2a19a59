"""The native decoder on a GPU. It is its own sampler: a call queues its passes, and never lets the device run dry."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from triton_ssd.engines.chunks import chunks
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.local.sampler import SampleQuery
from triton_ssd.engines.logprobs import pack_logprobs, read_logprobs
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cuda.frontier import DeviceFrontier, Root, rows_for_each
from triton_ssd.engines.native.cuda.layout import Layout
from triton_ssd.engines.native.cuda.model import BUCKETS, GraphModel, Stage
from triton_ssd.engines.native.cuda.processor import process_logits
from triton_ssd.engines.native.cuda.queue import Queue
from triton_ssd.engines.native.cuda.sampler import NO_TOKEN, DeviceSampler, read_candidates
from triton_ssd.engines.native.cuda.sources import new_table
from triton_ssd.engines.native.decoder import PagedDecoder
from triton_ssd.engines.native.kv import PagedContext
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.engines.native.rows import plan_rows
from triton_ssd.engines.native.tensors import ModelTensors
from triton_ssd.sampling.acceptance import Expansion
from triton_ssd.sampling.sampler import Logits
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.growth import first_step
from triton_ssd.speculation.guesses import Guesses
from triton_ssd.speculation.messages import Budget, DraftRequest, DraftResult, Frontier, Logprobs, SequenceId
from triton_ssd.speculation.paths import Bounds


class _Picks(NamedTuple):
    of: SampleQuery
    results: NDArray[Any]  # [row]: the sampler's, or the token and then its packed logprobs

    def token(self, row: int) -> int | None:
        return None if self.results[row, 0] == NO_TOKEN else int(self.results[row, 0])

    def logprobs(self, row: int, token: int) -> Logprobs:
        return read_logprobs(self.results[row, 1:], self.of.sampling.logprobs)

    def expansion(self, row: int) -> Expansion | None:
        return None if self.token(row) is None else Expansion(read_candidates(self.results[row]))


class GraphDecoder(PagedDecoder):
    def __init__(
        self,
        arch: Architecture,
        tensors: ModelTensors,
        pool: SlotPool,
        sequences: int,
        dtype: torch.dtype,
        queue: Queue,
        buckets: Sequence[int] = BUCKETS,
    ) -> None:
        super().__init__(arch, pool)
        self._queue, self._lookback = queue, arch.footprint.lookback
        self._tables: WeakKeyDictionary[PagedContext, torch.Tensor] = WeakKeyDictionary()  # of guesses
        with queue.active():
            self._model = GraphModel(arch, tensors, pool, sequences, dtype, queue, buckets)
            self._sampler = DeviceSampler(queue, self._model.max_rows)
            self._choose = {
                kind: Stage(queue, buckets, partial(_choose, self._model, self._sampler, *kind))
                for kind in product((False, True), repeat=2)
            }
            self._compile_choice()

    def logits(self, queries: Sequence[Query[PagedContext]]) -> list[Logits]:
        """Only checks and the rejection rule call this. Nothing else brings a row of logits to the host."""
        layout, wanted = self._lay_out(queries)
        with self._running():
            parts = [self._head(states).clone() for states in self._batches(layout, wanted)]
            logits = self._queue.download(torch.cat([self._model.logits[:0], *parts]))
        return _by_query(logits, queries)

    def sample(self, queries: Sequence[SampleQuery], wants_candidates: bool = False) -> list[_Picks]:
        plain = [each.query for each in queries]
        rows = [each.at(path) for each in queries for path in each.paths()]
        logprobs = not wants_candidates and any(each.sampling.logprobs is not None for each in queries)
        layout, wanted = self._lay_out(plain)
        with self._running():
            batches = zip(self._batches(layout, wanted), chunks(0, len(rows), self._model.max_rows), strict=True)
            parts = [self._sample(states, rows[chunk], wants_candidates, logprobs) for states, chunk in batches]
            results = self._queue.download(torch.cat(parts) if parts else self._sampler.results[:0])
        return list(map(_Picks, queries, _by_query(results, plain)))

    def score(self, queries: Sequence[Query[PagedContext]], tokens: Sequence[int]) -> NDArray[np.float32]:
        layout, wanted = self._lay_out(queries)
        with self._running():
            given = self._queue.upload(np.array(tokens)).split(self._model.max_rows)
            batches = zip(self._batches(layout, wanted), given, strict=True)
            return self._queue.download(torch.cat([pack_logprobs(self._head(states), own) for states, own in batches]))

    def grow(
        self,
        roots: Mapping[SequenceId, SampleQuery],
        request: DraftRequest,
        stopped: Callable[[], bool],
        guesses: Mapping[SequenceId, Guesses],
    ) -> DraftResult:
        """The host lays out the first step, whose nodes may lack KV on their paths. The device chooses the others."""
        budget = replace(request.budget, width=min(request.budget.width, self._model.max_rows))
        request = replace(request, budget=budget)
        if not (firsts := first_step(request, guesses)):
            return DraftResult()
        rows = [roots[name].at(node.path) for name, nodes in firsts.items() for node in nodes]
        layout, wanted = self._lay_out([row.query for row in rows])
        with self._running():
            self._sample(self._batches(layout, wanted)[0], rows, wants_candidates=True, logprobs=False)
            step = self._further_step([roots[name] for name in firsts], rows_for_each(request, firsts))
            guesses = {name: own for name, own in guesses.items() if request.frontiers[name].guesses}
            held = {name: self._root(roots[name], guesses.get(name)) for name in firsts}
            frontier = DeviceFrontier(self._queue, self._model.layout, self._sampler, request, held)
            return frontier.grow(firsts, step, stopped)

    @contextmanager
    def _running(self) -> Iterator[None]:
        started = time.perf_counter()
        with self._queue.active():
            yield
        self.pass_seconds += time.perf_counter() - started

    def _lay_out(self, queries: Sequence[Query[PagedContext]]) -> tuple[Layout, list[int]]:
        plan = plan_rows(queries)
        if plan.copies:  # Some are for other sequences, so they go before anything that can fail.
            with self._running():
                self._model.copy_states(plan.copies)
        return Layout.of(self.pool, self._lookback, plan), [row for answer in plan.answers for row in answer]

    def _batches(self, layout: Layout, wanted: list[int]) -> Sequence[torch.Tensor]:
        states = self._model.read(layout, wanted)
        return states.split(self._model.max_rows) if wanted else ()

    def _head(self, states: torch.Tensor) -> torch.Tensor:
        self._model.states[: len(states)] = states
        self._model.head(len(states))
        return self._model.logits[: len(states)]

    def _sample(
        self, states: torch.Tensor, rows: Sequence[SampleQuery], wants_candidates: bool, logprobs: bool
    ) -> torch.Tensor:
        logits = self._head(states)
        raw = logits.clone() if logprobs else None  # before the processors change them
        self._sampler.prepare([row.sampling for row in rows], [row.query.length for row in rows])
        if any(row.processor.changes(row.query.suffix) for row in rows):
            process_logits(self._queue, logits, [(row.processor, row.query.suffix) for row in rows])
        self._choose[any(row.sampling.cuts for row in rows), wants_candidates](len(rows))
        results = self._sampler.results[: len(rows)]
        if raw is None:
            return results.clone()
        return torch.cat([results[:, :1], pack_logprobs(raw, results[:, 0])], dim=1)

    def _root(self, query: SampleQuery, guesses: Guesses | None) -> Root:
        context = query.query.context
        if guesses and context not in self._tables:
            self._tables[context] = new_table(self._queue.device)
        return Root(context, query.sampling, guesses, self._tables[context] if guesses else None)

    def _further_step(self, roots: Sequence[SampleQuery], width: int) -> Callable[[], None]:
        """Lays out so many rows for each sequence, which the device fills in. Returns what queues their pass."""
        model, count = self._model, len(roots) * width
        choose = self._choose[any(root.sampling.cuts for root in roots), True]
        if width:
            model.load(Layout.idle(self.pool, self._lookback, [root.query.context for root in roots], width))
            self._sampler.prepare([root.sampling for root in roots for _ in range(width)], [0] * count)

        def step() -> None:
            model.body(count)
            model.head(count)
            choose(count)

        return step

    def _compile_choice(self) -> None:
        """A call without any row compiles the kernel that chooses rows, so that no request waits for that."""
        request = DraftRequest({"": Frontier((), Bounds(0))}, Budget(steps=1))
        roots = {"": Root(PagedContext(self.pool, (), 0), Sampling())}
        frontier = DeviceFrontier(self._queue, self._model.layout, self._sampler, request, roots)
        frontier.grow({"": []}, step=lambda: None, stopped=lambda: True)


def _choose(model: GraphModel, sampler: DeviceSampler, cuts: bool, wants_candidates: bool, rows: int) -> None:
    sampler.pick(model.logits[:rows], cuts, wants_candidates)


def _by_query(rows: NDArray[Any], queries: Sequence[Query[PagedContext]]) -> list[NDArray[Any]]:
    return np.split(rows, list(accumulate(query.count for query in queries)))[:-1]
