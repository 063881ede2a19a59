"""What the engines on TensorRT-LLM share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from triton_ssd.engines.limits import check_sequence, unusable, verifiable
from triton_ssd.engines.plan import EnginePlan
from triton_ssd.engines.trtllm.link import Pick
from triton_ssd.engines.trtllm.session import Job, Session
from triton_ssd.errors import DeadEndError, GenerationError
from triton_ssd.sampling.acceptance import accept
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.sampling.processor import LogitsProcessor
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import KvUsage, Outcome, SequenceId
from triton_ssd.speculation.paths import Proposal, Tokens, chain


@dataclass
class Held:
    tokens: Tokens
    sampling: Sampling


@dataclass
class Prefix(Held):
    """A sequence that TensorRT-LLM holds only in its cache of prefixes. Every request sends all of it."""

    read: int = 0

    def next_chunk(self, chunk: int | None) -> Job | None:
        """A job that only gets more of it cached, unless one call can read the rest."""
        if chunk is None or len(self.tokens) - self.read <= chunk:
            self.read = len(self.tokens)
            return None
        self.read += chunk
        return Job(self.tokens[: self.read], Sampling(cache_salt=self.sampling.cache_salt), steps=1)


HeldT = TypeVar("HeldT", bound=Held)


class SessionEngine(Generic[HeldT]):
    def __init__(self, session: Session, plan: EnginePlan) -> None:
        self._session, self._capacity, self._max_context = session, plan.capacity, plan.max_context
        self._tokenizer_file = plan.tokenizer_file
        self._open: dict[SequenceId, HeldT] = {}

    @property
    def pass_seconds(self) -> float:
        return self._session.waited_seconds

    def usage(self) -> KvUsage:
        return KvUsage(self._capacity.kv_tokens, in_use=sum(len(held.tokens) for held in self._open.values()))

    def close(self, sequence: SequenceId) -> None:
        del self._open[sequence]

    def shutdown(self) -> None:
        self._session.shutdown()


class SessionTarget(SessionEngine[HeldT]):
    verifies_trees = False

    def _check(self, tokens: Tokens, max_length: int) -> None:
        check_sequence(tokens, max_length, self._session.vocab_size, self._max_context)

    def _failure(self, held: Held) -> GenerationError:
        """Why the worker could pick no next token. It reports only that it could not."""
        settings = held.sampling.processors
        grammars = grammars_for(self._tokenizer_file) if settings.grammar or settings.thought else None
        processor = LogitsProcessor(settings, self._session.vocab_size, grammars)
        processor.extend(held.tokens)
        reason = processor.dead_end()
        return DeadEndError(reason) if reason else GenerationError(unusable(len(held.tokens)))

    def _chains(self, proposals: Mapping[SequenceId, Proposal]) -> dict[SequenceId, Tokens]:
        size, lookahead = self._session.vocab_size, self._capacity.lookahead
        return {sequence: chain(verifiable(proposal, size))[:lookahead] for sequence, proposal in proposals.items()}


def outcome_of(proposal: Tokens, picks: Sequence[Pick]) -> Outcome | None:
    """`picks` are the target's tokens along the proposal, as far as they are known. None if there are none."""
    if not (tokens := accept([proposal], lambda path: picks[len(path)].token if len(path) < len(picks) else None)):
        return None
    logprobs = tuple(pick.logprobs for pick in picks[: len(tokens)] if pick.logprobs)
    return Outcome(tokens, logprobs, forced=picks[len(tokens) - 1].forced)
