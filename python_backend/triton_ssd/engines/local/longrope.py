"""A model with `longrope` rotates all of a text's keys by other frequencies once the text passes a certain length.

Transformers chooses for each pass, by its last position, so cached keys and the other rows of a pass can disagree with
a row. Here a row has the logits of one pass over the text up to it, as in `generate`. That takes two decoders, a
*short* and a *long* one, each with a KV cache of its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from triton_ssd.engines.local.decoder import Context, Decoder, Query
from triton_ssd.sampling.sampler import Logits
from triton_ssd.speculation.messages import KvUsage
from triton_ssd.speculation.paths import Tokens

# Near the switch, the long cache prefills this many tokens for each new one, so that no single call takes them all.
_CATCH_UP_RATE = 16


class SwitchingContext:
    def __init__(self, short: Context, long: Context, switch: int) -> None:
        self.tokens: list[int] = []
        self._short, self._long, self._switch = short, long, switch
        self._announced = 0  # a length that the text is known to reach

    @property
    def stored(self) -> int:
        return self._current.stored

    @property
    def _length(self) -> int:
        return max(len(self.tokens), self._announced)

    @property
    def _current(self) -> Context:
        return self._long if self._length > self._switch else self._short

    def commit(self, tokens: Tokens) -> None:
        self.tokens += tokens
        _extend(self._short, self.tokens[: self._switch])
        if len(self.tokens) > self._switch:
            self._short.close()
        _extend(self._current, self.tokens)

    def reuse(self, upcoming: Tokens) -> int:
        offered = len(self.tokens) + len(upcoming) + 1  # A prompt's last token is never offered.
        self._announced = max(self._announced, offered)
        self.commit(())
        reused = self._current.reuse(upcoming)
        self.commit(upcoming[:reused])
        return reused

    def prune(self) -> None:
        self._short.prune()
        self._long.prune()

    def close(self) -> None:
        self._short.close()
        self._long.close()

    def split(self, query: Query[Any]) -> tuple[Query[Any] | None, Query[Any] | None]:
        """A query for the short decoder and one for the long. Their rows, one after the other, answer this one."""
        long_rows = min(query.count, max(0, query.length - self._switch))
        is_long = max(query.length, self._length) > self._switch
        short = long = None
        if query.count > long_rows or not is_long:
            suffix = query.suffix[: self._switch - len(self._short.tokens)]
            short = replace(query, context=self._short, suffix=suffix, count=query.count - long_rows)
        due = len(self.tokens) if is_long else max(0, self._switch - _CATCH_UP_RATE * (self._switch - self._length))
        _extend(self._long, self.tokens[:due])
        if long_rows or self._long.stored < len(self._long.tokens):
            long = replace(query, context=self._long, suffix=query.suffix if long_rows else (), count=long_rows)
        return short, long


class LongRopeDecoder:
    def __init__(self, short: Decoder[Any], long: Decoder[Any], switch: int) -> None:
        """Each decoder rotates every text by its own frequencies, and has room for all the KV."""
        self._short, self._long, self._switch = short, long, switch
        self.vocab_size, self.max_context, self.runs_trees = long.vocab_size, long.max_context, long.runs_trees
        self.pass_seconds = 0.0

    def open(self, tokens: Tokens, salt: str = "") -> SwitchingContext:
        context = SwitchingContext(self._short.open((), salt), self._long.open((), salt), self._switch)
        context.commit(tokens)
        return context

    def usage(self) -> KvUsage:
        """A text counts twice while it nears the switch."""
        short, long = self._short.usage(), self._long.usage()
        in_use = min(long.total, short.in_use + long.in_use)
        return replace(long, in_use=in_use, reusable=min(long.total - in_use, short.reusable + long.reusable))

    def logits(self, queries: Sequence[Query[Any]]) -> list[Logits]:
        split = [query.context.split(query) for query in queries]
        answers = [[np.empty((0, self.vocab_size), np.float32)] for _ in queries]
        for side, decoder in enumerate((self._short, self._long)):
            asked = {index: parts[side] for index, parts in enumerate(split) if parts[side]}
            if asked:
                for index, rows in zip(asked, decoder.logits(list(asked.values())), strict=True):
                    answers[index].append(rows)
        self.pass_seconds = self._short.pass_seconds + self._long.pass_seconds
        return [np.concatenate(parts) for parts in answers]


def _extend(context: Context, text: list[int]) -> None:
    context.commit(tuple(text[len(context.tokens) :]))
