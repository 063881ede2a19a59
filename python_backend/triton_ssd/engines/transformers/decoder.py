"""Any decoder-only model that keeps all that it remembers in a cache of Transformers.

The contexts stay within the KV memory between passes. The copies that a single pass makes can exceed it.
"""

import copy
import logging
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.transformers.contexts import CachedContext, Key, Store
from triton_ssd.engines.transformers.costs import has_only_full_attention
from triton_ssd.engines.transformers.model import cannot_roll_back, check_model, load_model
from triton_ssd.engines.transformers.probing import probe
from triton_ssd.engines.transformers.snapshots import take_apart
from triton_ssd.sampling.sampler import Logits
from triton_ssd.speculation.messages import KvUsage
from triton_ssd.speculation.paths import Tokens, shared_length

# A cache that cannot undo rows goes back to before a rejected proposal, so its next pass repeats the accepted tokens.
# Once they are more than this many, they get a pass of their own, which leaves a later snapshot.
_MOST_REPEATED = 16

logger = logging.getLogger(__name__)


class TransformersDecoder:
    runs_trees = False

    def __init__(self, plan: EnginePlan) -> None:
        check_model(plan)
        model = load_model(plan.checkpoint, getattr(torch, plan.dtype)).to(plan.placement.torch_device)
        self._cores = plan.placement.cores
        torch.set_num_threads(len(self._cores.usable))
        is_plain = has_only_full_attention(plan.checkpoint.text_config, plan.max_context)
        self._passes = probe(model, is_plain, plan.checkpoint)
        if plan.switch_length and not self._passes.method.undoes:
            raise cannot_roll_back(plan.checkpoint, "longrope needs a cache that can take back a token of a pass")
        if self._passes.method.widest == 1:
            logger.warning("%s takes a pass for each token, also of a prompt, or it would lose its state", plan)
        self._costs, self._sizes = plan.store_costs, plan.store_sizes
        self._store = Store(plan.kv_bytes, self._sizes.slots)
        self._least_length = 0
        self.vocab_size: int = model.get_input_embeddings().num_embeddings
        self.max_context = plan.max_context
        self.pass_seconds = 0.0

    def for_lengths_from(self, least_length: int) -> Self:
        """The same model in the same memory, which takes each text to be at least that long."""
        twin = copy.copy(self)
        twin._least_length = least_length
        return twin

    def open(self, tokens: Tokens, salt: str = "") -> CachedContext:
        return self._store.open(tokens, Key(salt, self._least_length))

    def usage(self) -> KvUsage:
        sizes, lookback = self._sizes, self._costs.lookback
        running, kept = self._own(self._store.running), self._own(self._store.kept)
        total, in_use = sizes.slots - sizes.reserve, sum(context.stored for context in running)
        windows = sum(min(context.stored, lookback + 1 + len(context.ahead)) for context in running)
        return KvUsage(
            total=total,
            in_use=in_use,
            reusable=min(max(0, total - in_use), sum(context.stored for context in kept)),
            recent_total=sizes.recent,  # A window drops what a chunk adds within the pass, so it needs no reserve.
            recent_in_use=windows if sizes.recent else 0,
            lookback=lookback,
            sequences=sizes.sequences,
        )

    @torch.inference_mode()
    def logits(self, queries: Sequence[Query[CachedContext]]) -> list[Logits]:
        torch.set_num_threads(len(self._cores.usable))
        before = self._passes.seconds
        answers: dict[int, Logits] = {}
        for context in dict.fromkeys(query.context for query in queries):
            group = [query for query in queries if query.context is context]
            rows = self._fork(group) if len(group) > 1 else [self._follow(group[0])]
            self._store.fit()
            answers.update(zip(map(id, group), rows, strict=True))
        self.pass_seconds += self._passes.seconds - before
        return [answers[id(query)] for query in queries]

    def _own(self, contexts: list[CachedContext]) -> list[CachedContext]:
        """The two decoders of `longrope` share a store. These are the contexts of this one."""
        return [context for context in contexts if context.key.least_length == self._least_length]

    def _follow(self, query: Query[CachedContext]) -> Logits:
        context, text_length = query.context, len(query.context.tokens)
        agreed = text_length + shared_length(context.ahead, query.suffix)
        start = context.resumable(min(agreed, query.length - query.count))
        stops: tuple[int, ...] = ()
        if query.suffix and not self._passes.method.undoes and text_length - start > _MOST_REPEATED:
            stops = (text_length - 1,)
        # A later query may ask for the last token's row, and a snapshot could not go back to compute it.
        held_back = 0 if self._passes.is_plain or query.count else 1
        context.roll_back(start)
        logits = self._advance(context, query.tokens_from(start), query.length - held_back, query.count, stops)
        context.stored, context.ahead = query.length, query.suffix
        return logits

    def _advance(
        self, context: CachedContext, tokens: list[int], end: int, count: int, stops: tuple[int, ...] = ()
    ) -> Logits:
        """Take the context to that length with these further tokens. Gives the logits of the last `count`."""
        if not self._passes.is_plain:
            stops += context.stops
        start, parts = context.stored, []
        for begin, stop in self._passes.spans(start, end, stops):
            wanted = max(0, stop - max(begin, end - count))
            parts.append(self._pass(context, tokens[begin - start : stop - start], wanted))
        if not parts:
            return np.empty((0, self.vocab_size), np.float32)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _pass(self, context: CachedContext, tokens: list[int], count: int) -> Logits:
        start, end = context.stored, context.stored + len(tokens)
        first = min(end, max(start, len(context.tokens))) if self._passes.method.undoes else end
        last_position = 0
        if end < self._least_length:  # A further token, at that position, makes the model take the text for long.
            tokens, last_position = [*tokens, 0], self._least_length - 1
        length = start + len(tokens)
        recorded = self._passes.recorded_rows(start, len(tokens), undoable=length - first)
        cache = self._cache_at(context, start)
        context.give_up_kv()
        self._store.evict(room=self._size_of(length) + recorded * self._costs.state)
        logits = self._passes.run(cache, start, [tokens], count + length - end, recorded, last_position)[0, :count]
        context.add(*take_apart(cache, length, first, end))
        context.is_spoiled |= bool(np.isnan(logits[:, 0]).any())
        return logits

    def _fork(self, queries: list[Query[CachedContext]]) -> list[Logits]:
        """Run the branches of one context as a batch, on throwaway copies of the cache that they share."""
        context = queries[0].context
        start = min(len(context.tokens), *(query.length - query.count for query in queries))
        if (reached := context.resumable(start)) < start:
            context.roll_back(reached)
            self._advance(context, context.tokens[reached:], start, count=0)
        rows = [query.tokens_from(start) for query in queries]
        width = max(map(len, rows))
        padded = [row + [0] * (width - len(row)) for row in rows]  # The model is causal, so this needs no mask.
        self._store.evict(room=len(rows) * self._size_of(start + width))
        cache = self._cache_at(context, start)
        cache.reorder_cache(torch.zeros(len(rows), dtype=torch.long))
        logits = self._passes.run_in_spans(cache, start, padded)
        return [logits[index, len(row) - queries[index].count : len(row)] for index, row in enumerate(rows)]

    def _cache_at(self, context: CachedContext, length: int) -> Any:
        return context.cache_at(length) if length else self._passes.new_cache()

    def _size_of(self, length: int) -> int:
        return (
            length * self._costs.token + min(length, self._costs.lookback + 1) * self._costs.recent + self._costs.state
        )
