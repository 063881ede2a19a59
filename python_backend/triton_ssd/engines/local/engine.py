"""What a target and a draft on a decoder share: the open sequences, their prefill and the sampling."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.local.decoder import Context, Decoder, Query
from triton_ssd.engines.local.sampler import DeviceDecoder, HostSampler, Picks, SampleQuery, Sampler
from triton_ssd.engines.local.shortlist import Shortlist
from triton_ssd.sampling.acceptance import Draws
from triton_ssd.sampling.grammar import Grammars
from triton_ssd.sampling.masks import LEAST_PATIENCE_SECONDS
from triton_ssd.sampling.processor import LogitsProcessor
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.guesses import Guesses
from triton_ssd.speculation.messages import KvUsage, SequenceId
from triton_ssd.speculation.paths import Tokens

_SCORED_ROWS = 256  # of one prompt in one pass, which bounds the memory of their logits
_SCORED_COST = 2  # in plain tokens of a prefill, which need no logits. The output layer may be a third of a model.
_PATIENCE_SHARE = 0.1  # A pass waits for one sequence's masks for this share of the previous pass, if that is long.


@dataclass
class PromptScores:
    """Of a prompt's tokens so far, from its second on."""

    top: int
    count: int = 0
    rows: bytearray = field(default_factory=bytearray)

    def add(self, packed: NDArray[np.float32]) -> None:
        self.count += len(packed)
        self.rows += packed[:, : 1 + 2 * self.top].tobytes()


@dataclass(eq=False)
class LocalSequence:
    context: Context
    sampling: Sampling
    processor: LogitsProcessor
    pending: Tokens  # committed tokens that the context gets a chunk at a time
    cached: int = 0
    spare: int = 0  # of the pending tokens: those whose room the orchestrator may lend to others for the next round
    guesses: Guesses | None = None  # only in a draft, as is the next
    shortlist: Shortlist | None = None
    scores: PromptScores | None = None  # only in a target, while it scores the prompt

    def prefill(self, budget: int) -> int:
        """Take what is cached, and then tokens until the next pass costs the budget. Says what it costs."""
        if self.scores is None:
            # Logits are not cached, so the last token must run. To reuse spare tokens would fill room that is lent.
            reused = self.context.reuse(self.pending[: -1 - self.spare])
            cost, most = 1, budget
        else:
            reused, cost = 0, _SCORED_COST
            most = min(math.ceil(budget / cost), _SCORED_ROWS)
        most = max(0, most - self.unstored)  # The draft may have had no room for its last chunk.
        chunk, self.pending = self.pending[reused : reused + most], self.pending[reused + most :]
        self.context.commit(chunk)
        self.cached += reused
        return cost * self.unstored

    def query(self, suffix: Tokens, count: int, draws: Draws = ()) -> SampleQuery:
        spans = self.shortlist.after(suffix).spans if self.shortlist else None
        return SampleQuery(Query(self.context, suffix, count, spans), self.sampling, self.processor, draws)

    @property
    def unstored(self) -> int:
        return max(0, len(self.context.tokens) - self.context.stored)


class LocalEngine:
    def __init__(
        self, decoder: Decoder[Any], prefill_chunk: int | None = None, grammars: Grammars | None = None
    ) -> None:
        self.decoder = decoder
        self._grammars = grammars
        self._device = decoder if isinstance(decoder, DeviceDecoder) else None
        self._prefill_chunk = prefill_chunk or decoder.max_context
        self._open: dict[SequenceId, LocalSequence] = {}
        self._shortest_first = cycle((False, True))
        self._patience = LEAST_PATIENCE_SECONDS

    @property
    def pass_seconds(self) -> float:
        return self.decoder.pass_seconds

    def usage(self) -> KvUsage:
        return self.decoder.usage()

    def close(self, sequence: SequenceId) -> None:
        self._open.pop(sequence).context.close()

    def shutdown(self) -> None:
        for sequence in list(self._open):
            self.close(sequence)

    def _start(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling) -> None:
        processor = LogitsProcessor(sampling.processors, self.decoder.vocab_size, self._grammars)
        processor.extend(tokens)
        self._open[sequence] = LocalSequence(self.decoder.open((), sampling.cache_salt), sampling, processor, tokens)

    def _prefill_chunk_of(self, sequences: Iterable[LocalSequence], budget: int) -> None:
        """The oldest and the shortest go first in turn, so a long prompt neither starves nor blocks the others."""
        waiting = [sequence for sequence in sequences if sequence.pending]
        if len(waiting) > 1 and next(self._shortest_first):
            waiting.sort(key=lambda sequence: len(sequence.pending))
        for sequence in waiting:
            budget -= sequence.prefill(budget)

    def _sample(self, queries: Sequence[SampleQuery], ranks: bool = False) -> Sequence[Picks]:
        """Only the host knows the rejection rule, and one pass serves all the queries."""
        rejects = any(each.sampling.rejects for each in queries)
        sampler: Sampler = self._device if self._device and not rejects else HostSampler(self.decoder)
        if not queries:
            return []
        before = self.pass_seconds
        picks = sampler.sample(queries, ranks)
        self._patience = max(LEAST_PATIENCE_SECONDS, _PATIENCE_SHARE * (self.pass_seconds - before))
        return picks

    def _has_mask(self, held: LocalSequence) -> bool:
        """Whether the next token can be picked. This also renews the patience for the masks of the coming pass."""
        if not (matcher := held.processor.matcher):
            return True
        matcher.set_patience(self._patience)
        return matcher.is_ready()
