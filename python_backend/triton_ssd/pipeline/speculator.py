"""The part of the orchestrator that comes up with proposals: a long n-gram match, a hit, or else the fallback."""

from triton_ssd.pipeline.branches import Branches
from triton_ssd.pipeline.draft_link import DraftLink
from triton_ssd.pipeline.observer import Observer
from triton_ssd.pipeline.sequence import Sequence
from triton_ssd.pipeline.timing import Stopwatch
from triton_ssd.speculation.cache import CacheKey
from triton_ssd.speculation.fallback import Fallback
from triton_ssd.speculation.messages import Mode, Outcome, Proposal, SequenceId
from triton_ssd.speculation.policy import Choice, Policy


class Speculator:
    """The scheduler calls `propose`, `draft_idles`, `speculate` and `settle` in every round.

    In `sd` nothing is drafted ahead, so every round is a redraft. In `ar` there is not even that.
    """

    def __init__(self, link: DraftLink, branches: Branches, policy: Policy, observer: Observer) -> None:
        self.draft, self.branches = link.state, branches
        self.waited = Stopwatch()  # while a round waits for the draft
        self.choice: Choice | None = None  # the latest in `auto` mode
        self._link, self._policy, self._observer = link, policy, observer
        self._drafted: set[SequenceId] = set()  # whose proposals are the draft's

    async def propose(self, sequences: list[Sequence]) -> dict[SequenceId, Proposal]:
        """This round's proposals. A sequence may get none."""
        with self.waited:
            await self.branches.finish()
        self._choose_tactics(sequences)
        wanting = [sequence for sequence in sequences if sequence.wants_proposal]
        copies = {sequence.id: copy for sequence in wanting if (copy := self._long_match(sequence))}
        wanting = [sequence for sequence in wanting if sequence.tactic.lookahead and sequence.id not in copies]
        hits = self.branches.look_up(wanting)
        missed = [sequence for sequence in wanting if sequence.id not in hits]
        copies |= {sequence.id: self._instant(sequence) for sequence in missed if not sequence.tactic.redraft_lookahead}
        redrafts = await self._redraft(sequences, [sequence for sequence in missed if sequence.id not in copies])
        self._drafted = hits.keys() | redrafts.keys()
        return copies | hits | redrafts

    def draft_idles(self, sequences: list[Sequence]) -> bool:
        """Whether the draft has little or nothing to do during this verification."""
        prefilling = not all(sequence.decoding for sequence in sequences)  # The draft's prefills are far shorter.
        return prefilling or bool(self.draft.down) or not any(sequence.speculates for sequence in sequences)

    def speculate(self, sequences: list[Sequence]) -> None:
        """Start work for the next round, while the target verifies this one."""
        self.branches.start(sequences, self._drafted)

    def settle(self, outcomes: dict[Sequence, tuple[CacheKey, Outcome]]) -> None:
        """The round has ended: stop the branches that lost, and learn from it."""
        self.branches.settle([key for key, outcome in outcomes.values() if not outcome.ends])
        for sequence, (_, outcome) in outcomes.items():
            if sequence.id in self._drafted:
                self._policy.evidence.judged(sequence.proposal, outcome.accepted)
            if sequence.match:
                self._policy.evidence.compared(sequence.match, outcome.tokens(sequence.proposal.tokens))

    async def release(self) -> None:
        """No sequence is left: free everything."""
        await self.branches.finish()
        self.branches.look_up([])
        if self._link.holds_more_than([]):
            await self._link.call([], [], target_idle=True)

    def _choose_tactics(self, sequences: list[Sequence]) -> None:
        batch = sum(sequence.decoding for sequence in sequences) or 1
        for sequence in sequences:
            choice = self._policy.choose(sequence.controls, batch)
            sequence.follow(choice)
            if sequence.controls.mode == Mode.AUTO:
                self.choice = choice

    def _long_match(self, sequence: Sequence) -> Proposal | None:
        if not (sequence.match and (length := sequence.tactic.copy_lengths[sequence.match.length])):
            return None
        self._observer.matched()
        return Proposal(sequence.match.tokens[:length])

    def _instant(self, sequence: Sequence) -> Proposal:
        """The fallbacks that wait for nothing."""
        tokens = sequence.match.tokens[: sequence.tactic.copy_lookahead] if sequence.match else ()
        self._observer.fell_back(sequence.tactic.fallback if tokens else Fallback.AR)
        return Proposal(tokens)

    async def _redraft(self, running: list[Sequence], missed: list[Sequence]) -> dict[SequenceId, Proposal]:
        """The fallbacks that wait for the draft. The sequences that hit keep their branches, and wait too."""
        if not missed:
            return {}
        lookaheads = {each: min(each.tactic.redraft_lookahead, each.room_after(0)) for each in missed}
        stems = [each.tactic.stem(each.id, (), lookahead) for each, lookahead in lookaheads.items()]
        with self.waited:
            drafted = dict(zip(missed, await self._link.call(running, stems, target_idle=True), strict=True))
        for sequence, proposal in drafted.items():  # The draft may be down, still reading, or out of context or KV.
            self._observer.fell_back(sequence.tactic.fallback if proposal.tokens else Fallback.AR)
        return {each.id: each.tactic.trim(proposal, lookaheads[each]) for each, proposal in drafted.items()}
