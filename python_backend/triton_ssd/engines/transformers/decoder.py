"""Any decoder-only model of Transformers whose cache can roll back."""

import copy
import inspect
import time
from collections.abc import Sequence
from typing import Any, Self
from weakref import WeakSet

import numpy as np
import torch
from transformers import DynamicCache

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.decoder import Query
from triton_ssd.engines.plan import EnginePlan
from triton_ssd.engines.transformers.model import cannot_roll_back, check_model, load_model
from triton_ssd.errors import StartupError
from triton_ssd.sampling.sampler import Logits
from triton_ssd.speculation.messages import KvUsage, Tokens, shared_length


class CachedContext:
    """A Transformers cache holds a single line of tokens: the first `stored` of tokens + `ahead`."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = list(tokens)
        # Given no config, the cache keeps every position even for a sliding window, so it can always go back.
        self.cache: Any = DynamicCache()
        self.stored = 0
        self.ahead: Tokens = ()

    def commit(self, tokens: Tokens) -> None:
        agreed = shared_length(self.ahead, tokens)
        if agreed < len(tokens):
            self.roll_back(len(self.tokens) + agreed)
        self.ahead = self.ahead[len(tokens) :]
        self.tokens += tokens

    def reuse(self, upcoming: Tokens) -> int:
        return 0  # Each cache is a tensor of its own.

    def prune(self) -> None:
        self.roll_back(len(self.tokens))

    def roll_back(self, length: int) -> None:
        if length < self.stored:
            self.cache.crop(length - self.stored)
            self.stored = length
            self.ahead = self.ahead[: max(0, length - len(self.tokens))]

    def close(self) -> None:
        self.cache, self.stored, self.ahead = DynamicCache(), 0, ()


class TransformersDecoder:
    runs_trees = False

    def __init__(self, plan: EnginePlan) -> None:
        check_model(plan)
        model = load_model(plan.checkpoint, getattr(torch, plan.dtype))
        self._model = model.to(plan.placement.torch_device)
        self._cores = plan.placement.cores
        self._cache_argument = _cache_argument(model, plan.checkpoint)
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self.vocab_size: int = model.get_input_embeddings().num_embeddings
        self.max_context = plan.max_context
        self.pass_seconds = 0.0
        self._kv_tokens = plan.capacity.kv_tokens
        self._contexts: WeakSet[CachedContext] = WeakSet()
        self._least_length = 0
        if self._looks_ahead():
            raise StartupError(
                f"{plan.checkpoint.name} ({model.config.model_type}) lets a token attend to later ones.",
                "Choose a decoder-only model with causal attention.",
            )

    def for_lengths_from(self, least_length: int) -> Self:
        """The same model, which takes each text to be at least that long."""
        twin = copy.copy(self)
        twin._least_length, twin._contexts = least_length, WeakSet()
        return twin

    def open(self, tokens: Tokens, salt: str = "") -> CachedContext:
        self._contexts.add(context := CachedContext(tokens))
        return context

    def usage(self) -> KvUsage:
        return KvUsage(self._kv_tokens, sum(context.stored for context in self._contexts))

    @torch.inference_mode()
    def logits(self, queries: Sequence[Query[CachedContext]]) -> list[Logits]:
        torch.set_num_threads(len(self._cores.usable))
        answers: dict[Query[CachedContext], Logits] = {}
        for context in dict.fromkeys(query.context for query in queries):
            group = list(dict.fromkeys(query for query in queries if query.context is context))
            answers.update(zip(group, self._fork(group) if len(group) > 1 else [self._follow(group[0])], strict=True))
        return [answers[query] for query in queries]

    @torch.inference_mode()
    def _looks_ahead(self) -> bool:
        """Families say so in many ways or not at all, and the logits would depend on the proposal."""
        torch.set_num_threads(len(self._cores.usable))
        first, second = self._forward([[4, 5, 6, 7], [4, 8, 9, 10]], DynamicCache(), 4)[:, 0]
        rounding = max(1e-3, 8 * torch.finfo(self._model.dtype).eps)
        return bool(np.linalg.norm(first - second) > rounding * np.linalg.norm(first))

    def _follow(self, query: Query[CachedContext]) -> Logits:
        """Move the context's own cache to the end of the query."""
        context = query.context
        agreed = len(context.tokens) + shared_length(context.ahead, query.suffix)
        context.roll_back(min(agreed, query.length - query.count))
        row = query.tokens_from(context.stored)
        if query.length < self._least_length:  # One more token, at that position, tells the model so.
            positions = torch.tensor([[*range(context.stored, query.length), self._least_length - 1]])
            logits: Logits = self._forward([[*row, 0]], context.cache, query.count + 1, positions)[0, :-1]
            context.cache.crop(-1)
        else:
            logits = self._forward([row], context.cache, query.count)[0]
        context.stored, context.ahead = query.length, query.suffix
        return logits

    def _fork(self, queries: list[Query[CachedContext]]) -> list[Logits]:
        """Run the branches of one context as a batch, on a throwaway copy of the KV that they share."""
        context = queries[0].context
        start = min(len(context.tokens), *(query.length - query.count for query in queries))
        if context.stored < start:
            self._follow(Query(context, ()))
        context.roll_back(start)
        cache: Any = copy.deepcopy(context.cache) if start else DynamicCache()  # An emptied one keeps its batch size.
        cache.batch_repeat_interleave(len(queries))
        rows = [query.tokens_from(start) for query in queries]
        width = max(map(len, rows))
        # Attention is causal, so padding on the right needs no mask.
        logits = self._forward([row + [0] * (width - len(row)) for row in rows], cache, width)
        return [logits[index, len(row) - queries[index].count : len(row)] for index, row in enumerate(rows)]

    def _forward(self, rows: list[list[int]], cache: Any, count: int, positions: torch.Tensor | None = None) -> Logits:
        """[row, the last `count` positions, vocabulary]."""
        options = {self._cache_argument: cache} | ({"logits_to_keep": count or 1} if self._trims_logits else {})
        options |= {} if positions is None else {"position_ids": positions.to(self._model.device)}
        started = time.perf_counter()
        output = self._model(torch.tensor(rows, device=self._model.device), use_cache=True, **options)
        logits: Logits = output.logits[:, output.logits.shape[1] - count :].float().cpu().numpy()
        self.pass_seconds += time.perf_counter() - started
        return logits


def _cache_argument(model: Any, checkpoint: Checkpoint) -> str:
    """The keyword that takes the cache, which differs between releases of Transformers."""
    if not (keywords := {"cache", "past_key_values"} & set(inspect.signature(model.forward).parameters)):
        raise cannot_roll_back(checkpoint)
    return min(keywords)
