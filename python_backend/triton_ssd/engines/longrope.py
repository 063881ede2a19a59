"""A model with `longrope` turns all of a text's keys one way up to a certain length, and another way beyond it.

Transformers chooses for each pass, by its last position, so cached keys and the other rows of a pass can disagree with
a row. Here a row has the logits of one pass over the text up to it, as in `generate`. That takes two caches.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from triton_ssd.engines.decoder import Query
from triton_ssd.engines.transformers_decoder import CachedContext, TransformersDecoder
from triton_ssd.sampling.sampler import Logits
from triton_ssd.speculation.messages import KvUsage, Tokens

# Nearing the switch, the long cache reads this many tokens for each of the text's, so no one call reads them all.
_PACE = 16


def switch_length(config: dict[str, Any]) -> int | None:
    """The longest text that is turned the short way, if there are two ways."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kinds = [rope, *(each for each in rope.values() if isinstance(each, dict))]  # Each kind of layer may have its own.
    key = "original_max_position_embeddings"
    return next((config.get(key) or kind.get(key) for kind in kinds if "long_factor" in kind), None)


class SwitchingContext:
    def __init__(self, short: CachedContext, long: CachedContext, switch: int) -> None:
        self.tokens: list[int] = []
        self._short, self._long, self._switch = short, long, switch
        self._announced = 0  # a length that the text is known to reach

    @property
    def stored(self) -> int:
        return (self._long if self._length > self._switch else self._short).stored

    @property
    def _length(self) -> int:
        return max(len(self.tokens), self._announced)

    def commit(self, tokens: Tokens) -> None:
        self.tokens += tokens
        _extend(self._short, self.tokens[: self._switch])
        if len(self.tokens) > self._switch:
            self._short.close()

    def reuse(self, upcoming: Tokens) -> int:
        self._announced = len(self.tokens) + len(upcoming) + 1  # A prompt's last token is never offered.
        return 0

    def prune(self) -> None:
        self._short.prune()
        self._long.prune()

    def close(self) -> None:
        self._short.close()
        self._long.close()

    def split(self, query: Query[Any]) -> list[Query[CachedContext]]:
        """Their rows, one after the other, answer the query."""
        long_rows = min(query.count, max(0, query.length - self._switch))
        is_long = max(query.length, self._length) > self._switch
        parts = []
        if query.count > long_rows or not is_long:
            suffix = query.suffix[: self._switch - len(self._short.tokens)]
            parts.append(Query(self._short, suffix, query.count - long_rows))
        due = len(self.tokens) if is_long else max(0, self._switch - _PACE * (self._switch - self._length))
        _extend(self._long, self.tokens[:due])
        if long_rows or self._long.stored < len(self._long.tokens):
            parts.append(Query(self._long, query.suffix if long_rows else (), long_rows))
        return parts


class LongRopeDecoder:
    runs_trees = False

    def __init__(self, decoder: TransformersDecoder, switch: int) -> None:
        self._decoder, self._switch = decoder, switch
        self.vocab_size, self.max_context = decoder.vocab_size, decoder.max_context
        self.pass_seconds = 0.0

    def open(self, tokens: Tokens, salt: str = "") -> SwitchingContext:
        short, long = self._decoder.open(()), self._decoder.open((), least_length=self._switch + 1)
        context = SwitchingContext(short, long, self._switch)
        context.commit(tokens)
        return context

    def usage(self) -> KvUsage:
        return self._decoder.usage()

    def logits(self, queries: Sequence[Query[Any]], borrow: bool) -> list[Logits]:
        split = [query.context.split(query) for query in queries]
        answers = iter(self._decoder.logits([part for parts in split for part in parts], borrow))
        self.pass_seconds = self._decoder.pass_seconds
        none = np.empty((0, self.vocab_size), np.float32)
        return [np.concatenate([none, *(next(answers) for _ in parts)]) for parts in split]


def _extend(context: CachedContext, text: list[int]) -> None:
    context.commit(tuple(text[len(context.tokens) :]))
