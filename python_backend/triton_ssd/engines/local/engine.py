"""What a target and a draft on a decoder share: the open sequences, their prefill and the sampling."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any, Generic, TypeVar

from triton_ssd.engines.chunks import next_chunk
from triton_ssd.engines.local.decoder import Decoder, Query
from triton_ssd.engines.local.sampler import DeviceDecoder, HostSampler, Picks, SampleQuery, Sampler
from triton_ssd.sampling.acceptance import Draws
from triton_ssd.sampling.grammar import Grammars
from triton_ssd.sampling.masks import LEAST_PATIENCE_SECONDS
from triton_ssd.sampling.processor import LogitsProcessor
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import KvUsage, SequenceId
from triton_ssd.speculation.paths import Tokens

_PATIENCE_SHARE = 0.1  # A pass waits for one sequence's masks for this share of the previous pass, if that is long.


class LocalSequence:
    def __init__(self, decoder: Decoder[Any], grammars: Grammars | None, tokens: Tokens, sampling: Sampling) -> None:
        self.sampling = sampling
        self.processor = LogitsProcessor(sampling.processors, decoder.vocab_size, grammars)
        self.processor.extend(tokens)
        self.context = decoder.open((), sampling.cache_salt)
        self.pending = tokens  # committed tokens that the context gets a chunk at a time
        self.cached = 0  # tokens whose KV came from the prefix cache
        self.spare = 0  # pending tokens whose room the orchestrator may lend to others for the next round

    @property
    def unstored(self) -> int:
        return max(0, len(self.context.tokens) - self.context.stored)

    def query(self, suffix: Tokens, count: int, draws: Draws = ()) -> SampleQuery:
        return SampleQuery(Query(self.context, suffix, count), self.sampling, self.processor, draws)

    def prefill(self, budget: int) -> int:
        """Give the context what is cached, and then a chunk. Returns how much of the budget the next pass takes."""
        # Logits are not cached, so the last token must run. To reuse spare tokens would fill room that is lent.
        reused = self.context.reuse(self.pending[: -1 - self.spare])
        self.cached += reused
        self._commit_chunk(reused, budget)
        return self.unstored

    def _commit_chunk(self, start: int, size: int) -> None:
        size = max(0, size - self.unstored)  # The draft may have had no room for its last chunk.
        chunk = next_chunk(start, len(self.pending), size)
        self.context.commit(self.pending[chunk])
        self.pending = self.pending[chunk.stop :]


SequenceT = TypeVar("SequenceT", bound=LocalSequence)


class LocalEngine(Generic[SequenceT]):
    def __init__(
        self, decoder: Decoder[Any], prefill_chunk: int | None = None, grammars: Grammars | None = None
    ) -> None:
        self.decoder = decoder
        self._grammars = grammars
        self._device = decoder if isinstance(decoder, DeviceDecoder) else None
        self._prefill_chunk = prefill_chunk or decoder.max_context
        self._open: dict[SequenceId, SequenceT] = {}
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

    def _prefill(self, sequences: Iterable[SequenceT]) -> None:
        """The prompts share one chunk. The oldest and the shortest go first in turn, so none starves or blocks."""
        waiting = [sequence for sequence in sequences if sequence.pending]
        if len(waiting) > 1 and next(self._shortest_first):
            waiting.sort(key=lambda sequence: len(sequence.pending))
        budget = self._prefill_chunk
        for sequence in waiting:
            budget -= sequence.prefill(budget)

    def _sample(self, queries: Sequence[SampleQuery], wants_candidates: bool = False) -> Sequence[Picks]:
        """One pass serves all the queries. Only the host knows the rejection rule, so one such query moves all."""
        if not queries:
            return []
        rejects = any(each.sampling.rejects for each in queries)
        sampler: Sampler = self._device if self._device and not rejects else HostSampler(self.decoder)
        before = self.pass_seconds
        picks = sampler.sample(queries, wants_candidates)
        self._patience = max(LEAST_PATIENCE_SECONDS, _PATIENCE_SHARE * (self.pass_seconds - before))
        return picks

    def _has_mask(self, state: SequenceT) -> bool:
        """Whether the next token can be picked. This also renews the patience for the masks of the coming pass."""
        if not (matcher := state.processor.matcher):
            return True
        matcher.set_patience(self._patience)
        return matcher.is_ready()
