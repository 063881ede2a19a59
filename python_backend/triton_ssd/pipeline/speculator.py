"""The part of the orchestrator that comes up with proposals, and drafts ahead for the next round."""

import asyncio
from collections.abc import Awaitable
from typing import Protocol

from triton_ssd.pipeline.draft_link import DraftLink
from triton_ssd.pipeline.line import CalleeState
from triton_ssd.pipeline.observer import Fallback, Observer
from triton_ssd.pipeline.sequence import Phase, Sequence
from triton_ssd.pipeline.timing import Stopwatch
from triton_ssd.speculation.cache import CacheKey, SpeculationCache
from triton_ssd.speculation.messages import Mode, Outcome, Proposal, SequenceId, Stem, Tokens
from triton_ssd.speculation.ngram import NgramIndex
from triton_ssd.speculation.prediction import best_guesses, guess_outcomes

_MAX_CANDIDATES = 16


class Speculator(Protocol):
    """The scheduler calls `propose`, `idles`, `speculate` and `observe` in every round, with all running sequences."""

    draft: CalleeState
    waited: Stopwatch  # while a round waits for the draft

    @property
    def cached_branches(self) -> int: ...

    async def propose(self, sequences: list[Sequence]) -> dict[SequenceId, Proposal]:
        """This round's proposals. A sequence may get none."""

    def idles(self, sequences: list[Sequence]) -> bool:
        """Whether the draft has little or nothing to do during this verification."""

    def speculate(self, sequences: list[Sequence]) -> None:
        """Start work for the next round, while the target verifies this one."""

    def observe(self, outcomes: dict[CacheKey, Outcome]) -> None:
        """Learn how the round ended."""

    async def release(self) -> None:
        """No sequence is left: free everything."""


class DraftSpeculator:
    """Proposes with a draft model. In `sd` nothing is drafted ahead, so every round takes the fallback."""

    def __init__(self, link: DraftLink, branches: int, observer: Observer) -> None:
        self.draft, self.waited = link.state, Stopwatch()
        self._cache = SpeculationCache()
        self._link, self._branches, self._observer = link, branches, observer
        self._drafting: asyncio.Task[None] | None = None
        self._guessed: list[CacheKey] = []  # the outcomes that the latest branches are for
        self._actual: dict[SequenceId, CacheKey] = {}

    @property
    def cached_branches(self) -> int:
        return len(self._cache)

    async def propose(self, sequences: list[Sequence]) -> dict[SequenceId, Proposal]:
        await self._finish_branches()
        wanting = [sequence for sequence in sequences if sequence.lookahead]
        proposals = {sequence.id: branch for sequence in wanting if (branch := self._look_up(sequence))}
        self._evict()
        if stems := [self._stem(sequence, ()) for sequence in wanting if sequence.id not in proposals]:
            proposals |= await self._redraft(sequences, stems)
        return proposals

    def idles(self, sequences: list[Sequence]) -> bool:
        prefills = any(sequence.phase is not Phase.DECODING for sequence in sequences)  # The draft's are far shorter.
        return prefills or not any(sequence.proposal.candidates for sequence in sequences)

    def speculate(self, sequences: list[Sequence]) -> None:
        branches = self._predict(sequences)
        self._guessed = list(branches)
        # One step on a new sequence makes the draft read the prompt while the target does.
        reading = [new for new in sequences if new.phase is not Phase.DECODING and new.lookahead_after(1)]
        stems = [*branches.values(), *(Stem(new.id, (), steps=1) for new in reading)]
        if stems or self._link.holds_more_than(sequences):
            self._drafting = asyncio.create_task(self._store(self._link.call(sequences, stems, target_idle=False)))

    def observe(self, outcomes: dict[CacheKey, Outcome]) -> None:
        self._actual = {key.sequence: key for key, outcome in outcomes.items() if not outcome.ends}
        if self._drafting and not self._drafting.done():
            self._link.keep_only(i for i, key in enumerate(self._guessed) if key == self._actual.get(key.sequence))

    async def release(self) -> None:
        await self._finish_branches()
        self._evict()
        if self._link.holds_more_than([]):
            await self._link.call([], [], target_idle=True)

    async def _redraft(self, sequences: list[Sequence], stems: list[Stem]) -> dict[SequenceId, Proposal]:
        """The fallback. The sequences that hit keep their branches, and wait for it too."""
        with self.waited:
            proposals = await self._link.call(sequences, stems, target_idle=True)
        for proposal in proposals:
            self._observer.fell_back(Fallback.REDRAFT if proposal.tokens else Fallback.NONE)
        return {stem.sequence: proposal for stem, proposal in zip(stems, proposals, strict=True)}

    def _predict(self, sequences: list[Sequence]) -> dict[CacheKey, Stem]:
        by_id = {sequence.id: sequence for sequence in sequences}
        guesses = (
            guess
            for sequence in sequences
            for guess in guess_outcomes(sequence.id, sequence.proposal, sequence.calibration)
            if sequence.needs_proposal_after(guess.accepted, guess.bonus)
        )
        branches = {}
        for guess in best_guesses(guesses, self._branches):
            sequence, outcome = by_id[guess.sequence], Outcome(guess.accepted, guess.bonus)
            branches[sequence.key(outcome)] = self._stem(sequence, outcome.tokens(sequence.proposal.tokens))
        return branches

    def _stem(self, sequence: Sequence, tokens: Tokens) -> Stem:
        lookahead = sequence.lookahead_after(len(tokens))
        if sequence.mode != Mode.SSD:
            return Stem(sequence.id, tokens, steps=lookahead)
        # The extra step ranks the bonus token after full acceptance. The extra candidate is the drafted token.
        return Stem(sequence.id, tokens, steps=lookahead + 1, top_n=min(self._branches + 1, _MAX_CANDIDATES))

    async def _store(self, branches: Awaitable[list[Proposal]]) -> None:
        for key, branch in zip(self._guessed, await branches, strict=False):  # The rest are prefills.
            self._cache.store(key, branch)

    async def _finish_branches(self) -> None:
        drafting, self._drafting = self._drafting, None
        if drafting:
            with self.waited:
                await drafting

    def _look_up(self, sequence: Sequence) -> Proposal | None:
        key = self._actual.get(sequence.id)
        if key is None or not sequence.proposal.candidates:  # The last round had nothing to guess outcomes from.
            return None
        branch = self._cache.take(key)
        sequence.record.looked_up(hit=branch is not None)
        return branch

    def _evict(self) -> None:
        self._observer.evicted(len(self._cache))
        self._cache.clear()


class NgramSpeculator:
    """Proposes by lookup in prompt and output. That is instant, so there is nothing to draft ahead."""

    cached_branches = 0

    def __init__(self) -> None:
        self.draft, self.waited = CalleeState(), Stopwatch()
        self._indices: dict[Sequence, NgramIndex] = {}

    async def propose(self, sequences: list[Sequence]) -> dict[SequenceId, Proposal]:
        wanting = [sequence for sequence in sequences if sequence.lookahead]
        self._indices = {sequence: self._indices.get(sequence) or NgramIndex() for sequence in wanting}
        return {
            sequence.id: Proposal(index.propose(sequence.tokens, sequence.lookahead))
            for sequence, index in self._indices.items()
        }

    def idles(self, sequences: list[Sequence]) -> bool:
        return True

    def speculate(self, sequences: list[Sequence]) -> None:
        pass

    def observe(self, outcomes: dict[CacheKey, Outcome]) -> None:
        pass

    async def release(self) -> None:
        self._indices = {}
