"""Target and draft on a decoder in this process: the part that the native and transformers engines share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from triton_ssd.engines.decoder import Context, Decoder, Query
from triton_ssd.engines.interface import Advice
from triton_ssd.errors import GenerationError
from triton_ssd.sampling.acceptance import accept
from triton_ssd.sampling.sampler import Logits, pick_token, rank_tokens
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import Candidates, Outcome, Proposal, SequenceId, Stem, Tokens


class _Open(NamedTuple):
    context: Context
    sampling: Sampling


class _LocalEngine:
    def __init__(self, decoder: Decoder[Any]) -> None:
        self.decoder = decoder
        self._open: dict[SequenceId, _Open] = {}

    def close(self, sequence: SequenceId) -> None:
        self._open.pop(sequence).context.close()

    def shutdown(self) -> None:
        for sequence in list(self._open):
            self.close(sequence)

    def _knows(self, token: int) -> bool:
        return 0 <= token < self.decoder.vocab_size


class LocalTarget(_LocalEngine):
    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        if max_length > self.decoder.max_context:
            raise GenerationError(f"{max_length} tokens exceed the target's context of {self.decoder.max_context}")
        if not all(map(self._knows, tokens)):
            raise GenerationError(f"the prompt has a token outside the target's {self.decoder.vocab_size} ids")
        self._open[sequence] = _Open(self.decoder.open(tokens), sampling)

    def verify(
        self, proposals: Mapping[SequenceId, Tokens], borrow: bool
    ) -> dict[SequenceId, Outcome | GenerationError]:
        queries = [self._query(sequence, proposal) for sequence, proposal in proposals.items()]
        rounds = zip(proposals, queries, self.decoder.logits(queries, borrow), strict=True)
        return {sequence: self._settle(sequence, query.suffix, logits) for sequence, query, logits in rounds}

    def _query(self, sequence: SequenceId, proposal: Tokens) -> Query[Context]:
        proposal = tuple(takewhile(self._knows, proposal))  # The draft's vocabulary may be padded further.
        return Query(self._open[sequence].context, proposal, len(proposal) + 1)

    def _settle(self, sequence: SequenceId, proposal: Tokens, logits: Logits) -> Outcome | GenerationError:
        context, sampling = self._open[sequence]
        result = accept(proposal, logits, sampling, len(context.tokens))
        if result is None:
            return GenerationError(f"the target's logits for position {len(context.tokens)} are not finite")
        outcome = Outcome(*result)
        context.commit(outcome.tokens(proposal))
        return outcome


@dataclass
class _Rollout:
    """A proposal in the making."""

    stem: Stem
    sampling: Sampling
    query: Query[Context]  # for the next step
    tokens: list[int] = field(default_factory=list)
    candidates: list[Candidates] = field(default_factory=list)
    stuck: bool = False

    def step(self, logits: Logits) -> None:
        position = self.query.length
        token = pick_token(logits, self.sampling, position)
        if token is None:
            self.stuck = True
            return
        self.tokens.append(token)
        if self.stem.top_n:
            self.candidates.append(rank_tokens(logits, self.sampling, position, token, self.stem.top_n))
        self.query = Query(self.query.context, (*self.query.suffix, token))


class LocalDraft(_LocalEngine):
    def open(self, sequence: SequenceId, tokens: Tokens, sampling: Sampling, max_length: int) -> None:
        self._open[sequence] = _Open(self.decoder.open(self._readable(tokens)), sampling)

    def extend(self, sequence: SequenceId, tokens: Tokens) -> None:
        self._open[sequence].context.commit(self._readable(tokens))

    def draft(self, stems: Sequence[Stem], advice: Callable[[], Advice]) -> list[Proposal]:
        rollouts = [self._start(stem) for stem in stems]
        while True:
            wanted, borrow = advice()
            active = [rollout for index, rollout in enumerate(rollouts) if index in wanted and self._can_step(rollout)]
            if not active:
                return [Proposal(tuple(rollout.tokens), tuple(rollout.candidates)) for rollout in rollouts]
            rows = self.decoder.logits([rollout.query for rollout in active], borrow)
            for rollout, logits in zip(active, rows, strict=True):
                rollout.step(logits[0])

    def _start(self, stem: Stem) -> _Rollout:
        context, sampling = self._open[stem.sequence]
        return _Rollout(stem, sampling, Query(context, self._readable(stem.tokens)))

    def _can_step(self, rollout: _Rollout) -> bool:
        fits = rollout.query.length <= self.decoder.max_context
        return fits and not rollout.stuck and len(rollout.tokens) < rollout.stem.steps

    def _readable(self, tokens: Tokens) -> Tokens:
        """The target's vocabulary may be padded further. Misreading such a token can only spoil a guess."""
        return tuple(token if self._knows(token) else 0 for token in tokens)
