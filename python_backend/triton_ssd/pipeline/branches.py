"""Drafting ahead: while the target verifies, the draft fills the speculation cache with a branch for each guess."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Container
from dataclasses import replace

from triton_ssd.pipeline.draft_link import DraftLink
from triton_ssd.pipeline.observer import Observer
from triton_ssd.pipeline.sequence import Sequence
from triton_ssd.speculation.cache import CacheKey, SpeculationCache
from triton_ssd.speculation.evidence import Evidence
from triton_ssd.speculation.messages import Outcome, Proposal, SequenceId, Stem
from triton_ssd.speculation.prediction import Guess, guess_outcomes
from triton_ssd.speculation.spread import SPREADS, Budget


class Branches:
    """In every round: `start`, then `settle` when the outcomes are in, then `finish` and `look_up`."""

    def __init__(self, link: DraftLink, cache: SpeculationCache, evidence: Evidence, observer: Observer) -> None:
        self.cache = cache
        self._link, self._evidence, self._observer = link, evidence, observer
        self._drafting: asyncio.Task[None] | None = None
        self._guessing: set[SequenceId] = set()  # the sequences whose outcomes will be looked up
        self._guessed: list[CacheKey] = []  # the outcomes that the latest branches are for
        self._actual: dict[SequenceId, CacheKey] | None = None  # None while the target verifies

    def start(self, sequences: list[Sequence], drafted: Container[SequenceId]) -> None:
        """A proposal that is not among the `drafted` has no candidates to guess from, so it is scored first."""
        self._guessing, self._guessed, self._actual = set(), [], None
        if unscored := [sequence for sequence in sequences if sequence.speculates and sequence.id not in drafted]:
            stems = [stem for sequence in unscored for stem in _scoring_stems(sequence)]
            scores = self._link.call(sequences, stems, target_idle=False)
            self._drafting = asyncio.create_task(self._branch_once_scored(sequences, unscored, scores))
        elif branches := self._branch(sequences):
            self._drafting = asyncio.create_task(self._store(branches))

    def settle(self, outcomes: list[CacheKey]) -> None:
        """If the draft is still at work, it may drop all branches but the winners."""
        self._actual = actual = {key.sequence: key for key in outcomes}
        if self._drafting and not self._drafting.done():
            self._link.keep_only(index for index, key in enumerate(self._guessed) if key == actual.get(key.sequence))

    async def finish(self) -> None:
        drafting, self._drafting = self._drafting, None
        if drafting:
            await drafting

    def look_up(self, sequences: list[Sequence]) -> dict[SequenceId, Proposal]:
        """The branches that won. The others leave the cache."""
        hits, counts = {}, Counter(key.sequence for key in self._guessed)
        for sequence in sequences:
            if sequence.id in self._guessing and (key := (self._actual or {}).get(sequence.id)):
                if branch := self.cache.take(key):
                    hits[sequence.id] = sequence.tactic.trim(branch, sequence.tactic.lookahead)
                sequence.record.looked_up(hit=bool(branch))
                self._evidence.looked_up(counts[sequence.id], hit=bool(branch))
        self._observer.evicted(len(self.cache))
        self.cache.clear()
        return hits

    def _branch(self, sequences: list[Sequence]) -> Awaitable[list[Proposal]] | None:
        """Guess the outcomes, and send the draft a stem for each guess that the cache has room for."""
        guessing = {each.id: each for each in sequences if each.speculates and each.proposal.candidates}
        wanted = [guess for sequence in guessing.values() for guess in self._guesses(sequence)]
        admitted, stems = self.cache.admit(wanted), []
        self._observer.crowded_out(len(wanted) - len(admitted))
        self._guessing = set(guessing)
        for guess in admitted:
            sequence, outcome = guessing[guess.sequence], Outcome(guess.accepted, guess.bonus)
            tokens, tactic = outcome.tokens(sequence.proposal.tokens), sequence.tactic
            self._guessed.append(sequence.key(outcome))
            stems.append(tactic.stem(sequence.id, tokens, min(tactic.lookahead, sequence.room_after(len(tokens)))))
        # One step on a new sequence makes the draft read the prompt while the target does.
        reading = [new for new in sequences if not new.decoding and new.tactic.lookahead]
        stems += [Stem(new.id, (), steps=1) for new in reading if new.room_after(1)]
        if stems or self._link.holds_more_than(sequences):
            return self._link.call(sequences, stems, target_idle=False)
        return None

    def _guesses(self, sequence: Sequence) -> list[Guess]:
        guesses = guess_outcomes(sequence.id, sequence.proposal, sequence.calibration)
        useful = (guess for guess in guesses if sequence.needs_proposal_after(guess.accepted, guess.bonus))
        budget = Budget(sequence.tactic.branches, len(sequence.proposal.tokens), self._evidence.acceptance.value)
        return SPREADS[sequence.tactic.spread](useful, budget)

    async def _branch_once_scored(
        self, sequences: list[Sequence], unscored: list[Sequence], scores: Awaitable[list[Proposal]]
    ) -> None:
        steps = iter(await scores)
        if self._actual is not None:  # The outcomes came first, so there is nothing left to guess.
            return
        for sequence in unscored:
            positions = [next(steps).candidates for _ in range(len(sequence.proposal.tokens) + 1)]
            if all(positions):
                sequence.proposal = replace(sequence.proposal, candidates=tuple(each[0] for each in positions))
        if branches := self._branch(sequences):
            await self._store(branches)

    async def _store(self, branches: Awaitable[list[Proposal]]) -> None:
        for key, branch in zip(self._guessed, await branches, strict=False):  # The rest are prefills.
            self.cache.store(key, branch)


def _scoring_stems(sequence: Sequence) -> list[Stem]:
    """A step after each prefix of the proposal. They share their KV, so together they are one pass."""
    tokens = sequence.proposal.tokens
    return [Stem(sequence.id, tokens[:length], 1, sequence.tactic.top_n) for length in range(len(tokens) + 1)]
