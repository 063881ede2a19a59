"""The native decoder on a GPU. It is its own picker: a call queues all of its passes, and waits for the device once."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise, product, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from triton_ssd.engines.decoder import Query
from triton_ssd.engines.interface import Advice
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cuda.layout import Layout
from triton_ssd.engines.native.cuda.model import BUCKETS, GraphModel, Stage
from triton_ssd.engines.native.cuda.queue import Queue
from triton_ssd.engines.native.cuda.sampler import NO_TOKEN, DeviceSampler, read_candidates
from triton_ssd.engines.native.cuda.shaping import DeviceShaping
from triton_ssd.engines.native.kv import PagedContext, PagedDecoder
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.engines.native.tensors import ModelTensors
from triton_ssd.engines.native.weights import load_weights
from triton_ssd.engines.picker import Ask
from triton_ssd.sampling.sampler import Logits
from triton_ssd.sampling.settings import MAX_LOGPROBS
from triton_ssd.speculation.messages import Logprobs, Proposal


class _Picks(NamedTuple):
    ask: Ask
    results: NDArray[Any]  # [row]: the token, and perhaps its log-probability, the likeliest tokens and theirs

    def token(self, row: int) -> int | None:
        return None if self.results[row, 0] == NO_TOKEN else int(self.results[row, 0])

    def logprobs(self, row: int, token: int) -> Logprobs:
        tokens, values = self.results[row, 2:].reshape(2, -1)[:, : self.ask.sampling.logprobs]
        return Logprobs(float(self.results[row, 1]), tuple(zip(map(int, tokens), values.tolist(), strict=True)))


class GraphDecoder(PagedDecoder):
    def __init__(
        self,
        shape: Architecture,
        tensors: ModelTensors,
        pool: SlotPool,
        dtype: torch.dtype,
        queue: Queue,
        buckets: Sequence[int] = BUCKETS,
    ) -> None:
        super().__init__(shape, pool)
        self._queue = queue
        with queue.active():
            self._model = GraphModel(shape, load_weights(tensors, queue.device, dtype), pool.total, queue, buckets)
            self._sampler = DeviceSampler(queue, self._model.max_rows)
            self._choose = {
                kind: Stage(queue, buckets, partial(_choose, self._model, self._sampler, *kind))
                for kind in product((False, True), repeat=2)
            }

    def logits(self, queries: Sequence[Query[PagedContext]], borrow: bool) -> list[Logits]:
        """For checks and for the rejection rule. Nothing else brings a row of logits to the host."""
        layout, wanted = _lay_out(queries)
        with self._running():
            parts = [self._head(states).clone() for states in self._batches(layout, wanted)]
            logits = self._queue.download(torch.cat([self._model.logits[:0], *parts]))
        return _by_query(logits, queries)

    def pick(self, asks: Sequence[Ask], borrow: bool) -> list[_Picks]:
        queries = [ask.query for ask in asks]
        layout, wanted = _lay_out(queries)
        with self._running():
            batches, rows = self._batches(layout, wanted), [row for ask in asks for row in ask.rows()]
            reports = any(ask.sampling.logprobs is not None for ask in asks)
            parts = [
                self._verify(states, rows[index * self._model.max_rows :][: len(states)], reports)
                for index, states in enumerate(batches)
            ]
            results = self._queue.download(torch.cat(parts) if parts else self._sampler.results[:0])
        return list(map(_Picks, asks, _by_query(results, queries)))

    def roll_out(self, asks: Sequence[Ask], advice: Callable[[], Advice]) -> list[Proposal]:
        """Advice counts only at the start: a step takes as long for one branch as for a few dozen."""
        wanted = advice().wanted
        proposals: dict[int, Proposal] = {}
        order = [index for index in _by_context([ask.query for ask in asks]) if index in wanted]
        for start in range(0, len(order), self._model.max_rows):
            batch = order[start : start + self._model.max_rows]
            batch.sort(key=lambda index: not asks[index].steps)
            proposals.update(zip(batch, self._roll_out([asks[index] for index in batch]), strict=False))
        return [proposals.get(index, Proposal()) for index in range(len(asks))]

    @contextmanager
    def _running(self) -> Iterator[None]:
        started = time.perf_counter()
        with self._queue.active():
            yield
        self.pass_seconds += time.perf_counter() - started

    def _batches(self, layout: Layout, wanted: list[int]) -> Sequence[torch.Tensor]:
        states = self._model.read(layout, wanted)
        return states.split(self._model.max_rows) if wanted else ()

    def _head(self, states: torch.Tensor) -> torch.Tensor:
        self._model.states[: len(states)] = states
        self._model.head(len(states))
        return self._model.logits[: len(states)]

    def _verify(self, states: torch.Tensor, rows: Sequence[Ask], reports: bool) -> torch.Tensor:
        logits = self._head(states)
        logprobs = logits.log_softmax(dim=1) if reports else None  # before the shaping changes them
        tokens = next(self._picks(rows))[:, :1]
        if logprobs is None:
            return tokens
        top = logprobs.topk(min(MAX_LOGPROBS, self.vocab_size))
        return torch.cat([tokens, logprobs.gather(1, tokens.long().clamp(min=0)), top.indices, top.values], dim=1)

    def _picks(self, rows: Sequence[Ask]) -> Iterator[torch.Tensor]:
        """The sampler's results for the model's logits, and then for each further step of the planned rows."""
        model, count = self._model, len(rows)
        self._sampler.prepare([row.sampling for row in rows], [row.query.length for row in rows])
        choose = self._choose[any(row.sampling.cuts for row in rows), any(row.top_n for row in rows)]
        shaping = None
        if any(row.history.shapes for row in rows):
            pasts = [(row.history, row.query.suffix) for row in rows]
            shaping = DeviceShaping(self._queue, model.logits[:count], pasts)
        while True:
            if shaping:
                shaping.apply()
            choose(count)
            yield self._sampler.results[:count].clone()
            if shaping:
                shaping.append(self._sampler.results[:count, 0])
            model.body(count)
            model.head(count)

    def _roll_out(self, asks: list[Ask]) -> list[Proposal]:
        """For the asks that have steps, which come first."""
        layout, wanted = _lay_out([ask.query for ask in asks])
        asks, spans = asks[: len(wanted)], [ask.steps - 1 for ask in asks[: len(wanted)]]  # A last token never runs.
        taken = self.pool.take(sum(spans))
        slots = [taken[start:stop] for start, stop in pairwise(accumulate(spans, initial=0))]
        try:
            results = self._run_steps(layout, wanted, asks, slots)
        except BaseException:
            self.pool.give_back(taken)
            raise
        return [_harvest(*rollout) for rollout in zip(asks, results, slots, strict=True)]

    def _run_steps(self, first: Layout, wanted: list[int], asks: list[Ask], slots: list[list[int]]) -> NDArray[Any]:
        """[ask, step, the sampler's results]."""
        with self._running():
            batches = self._batches(first, wanted)
            if not batches:
                return self._queue.download(self._sampler.results[:0])
            self._head(batches[0])
            later = Layout()
            for ask, own in zip(asks, slots, strict=True):
                later.add_rollout(ask.query, own)
            self._model.plan(later)
            picks = self._picks(asks)
            return self._queue.download(torch.stack([next(picks) for _ in range(max(map(len, slots)) + 1)], dim=1))


def _choose(model: GraphModel, sampler: DeviceSampler, cuts: bool, ranks: bool, rows: int) -> None:
    sampler.pick(model.logits[:rows], cuts, ranks)
    model.advance(sampler.results[:rows, 0])


def _by_context(queries: Sequence[Query[PagedContext]]) -> list[int]:
    """The queries' indices, with those of one context together."""
    firsts: dict[PagedContext, int] = {}
    return sorted(range(len(queries)), key=lambda index: firsts.setdefault(queries[index].context, index))


def _lay_out(queries: Sequence[Query[PagedContext]]) -> tuple[Layout, list[int]]:
    """Also the rows that answer the queries, in the queries' order."""
    layout = Layout()
    answers = {index: layout.add(queries[index]) for index in _by_context(queries)}
    return layout, [row for index in range(len(queries)) for row in answers[index]]


def _by_query(rows: NDArray[Any], queries: Sequence[Query[PagedContext]]) -> list[NDArray[Any]]:
    return np.split(rows, list(accumulate(query.count for query in queries)))[:-1]


def _harvest(ask: Ask, results: NDArray[Any], slots: list[int]) -> Proposal:
    """Now that the tokens are known, their KV can join the context's tree."""
    tokens = tuple(takewhile(lambda token: token != NO_TOKEN, map(int, results[: ask.steps, 0].tolist())))
    ask.query.context.graft(ask.query.suffix, tokens, slots)
    return Proposal(tokens, tuple(read_candidates(results[: len(tokens)], ask.top_n)) if ask.top_n else ())
