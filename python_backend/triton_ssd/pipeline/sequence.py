"""One request's state in the orchestrator. Its token list is the only truth: KV is a cache of it."""

import asyncio
import secrets
import time
from dataclasses import replace
from typing import Protocol

from triton_ssd.errors import GenerationError
from triton_ssd.pipeline.request import DEFAULT_MAX_TOKENS, Chunk, FinishReason, Request, Stats
from triton_ssd.speculation.cache import CacheKey
from triton_ssd.speculation.messages import Mode, Outcome, Proposal, Tokens, Update
from triton_ssd.speculation.prediction import Calibration


class Detokenizer(Protocol):
    def add(self, tokens: Tokens, last: bool) -> str:
        """The text that these tokens complete."""


class Sequence:
    def __init__(
        self,
        request: Request,
        mode: Mode,
        lookahead: int,
        max_context: int,
        end_tokens: frozenset[int],
        detokenizer: Detokenizer,
    ) -> None:
        self.id = secrets.token_hex(16)
        self.request = request
        self.mode = mode
        self.tokens = list(request.prompt)
        self.max_length = min(len(request.prompt) + (request.max_tokens or DEFAULT_MAX_TOKENS), max_context)
        self.proposal = Proposal()  # the one for the current round
        self.calibration = Calibration()
        self.stats = Stats()
        self.finished = False
        self.chunks: asyncio.Queue[Chunk | GenerationError] = asyncio.Queue()
        self._lookahead = 0 if mode == Mode.AR else lookahead
        self._end_tokens = frozenset() if request.ignore_eos else end_tokens
        self._detokenizer = detokenizer
        self._arrived = self._decode_started = time.perf_counter()
        self._target_seconds_before = 0.0

    @property
    def round(self) -> int:
        return self.stats.rounds

    @property
    def lookahead(self) -> int:
        """For the current round. The first has no proposal, so the first token never waits for the draft."""
        return self.lookahead_after(0) if self.round else 0

    def lookahead_after(self, new_tokens: int) -> int:
        room = self.max_length - len(self.tokens) - new_tokens - 1  # A round adds a bonus token too.
        return max(0, min(self._lookahead, room))

    def needs_proposal_after(self, accepted: int, bonus: int) -> bool:
        return bonus not in self._end_tokens and self.lookahead_after(accepted + 1) > 0

    def propose(self, proposal: Proposal) -> None:
        """Cut before any end token. The target can then reach one only as a bonus token, which is last."""
        ends = (index for index, token in enumerate(proposal.tokens) if token in self._end_tokens)
        self.proposal = proposal.cut(min(self.lookahead, next(ends, self.lookahead)))

    def key(self, outcome: Outcome) -> CacheKey:
        """For an outcome of the current round."""
        return CacheKey(self.id, self.round, outcome.accepted, outcome.bonus)

    def update(self, seen: int) -> Update:
        """For a callee that has `seen` this many of the tokens."""
        tail = tuple(self.tokens[seen:])
        return Update(self.id, self.round, len(self.tokens), tail, self.request.sampling, self.max_length)

    def advance(self, outcome: Outcome, target_seconds: float) -> Outcome:
        """Take a round's tokens and send them on. `target_seconds` is the verifier's running total."""
        tokens = outcome.tokens(self.proposal.tokens)
        self.tokens += tokens
        self.calibration.learn(self.proposal, outcome.accepted)
        self._count(outcome, target_seconds)
        stops = outcome.bonus in self._end_tokens
        self.finished |= stops or len(self.tokens) >= self.max_length  # The client may have left in this round.
        text = self._detokenizer.add(tokens[:-1] if stops else tokens, last=self.finished)
        chunk = Chunk(text, tokens, len(self.request.prompt))
        if self.finished:
            chunk = replace(chunk, finish_reason=FinishReason.STOP if stops else FinishReason.LENGTH, stats=self.stats)
        self.chunks.put_nowait(chunk)
        return replace(outcome, ends=self.finished)

    def fail(self, reason: str) -> None:
        if not self.finished:
            self.finished = True
            self.chunks.put_nowait(GenerationError(reason))

    def _count(self, outcome: Outcome, target_seconds: float) -> None:
        stats, now = self.stats, time.perf_counter()
        if stats.rounds == 0:
            stats.prefill_seconds = now - self._arrived
            self._decode_started, self._target_seconds_before = now, target_seconds
        else:
            stats.decode_seconds = now - self._decode_started
            stats.bubble_ratio = 1 - (target_seconds - self._target_seconds_before) / stats.decode_seconds
        stats.rounds += 1
        stats.drafted += len(self.proposal.tokens)
        stats.accepted += outcome.accepted
