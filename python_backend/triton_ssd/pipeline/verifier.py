"""The part of the orchestrator that talks to the target."""

import logging
from collections.abc import Awaitable

from triton_ssd.errors import GenerationError
from triton_ssd.pipeline.rpc import PROBE, Caller, describe
from triton_ssd.pipeline.sequence import Phase, Sequence, TargetState
from triton_ssd.pipeline.telemetry.recorder import Ending
from triton_ssd.speculation.messages import Outcome, Verdict, VerifyCall, VerifyReply
from triton_ssd.speculation.paths import Proposal, chain
from triton_ssd.speculation.selection import RoundStates, Selection

logger = logging.getLogger(__name__)


class TargetDownError(GenerationError):
    """No request can go on."""


class Verifier:
    def __init__(self, caller: Caller[VerifyCall, VerifyReply]) -> None:
        self.target = caller.state
        self.verifies_trees = False  # Every reply says whether it does.
        self._caller = caller
        self._held: list[Sequence] = []  # those of the latest call. The target closes any that the next leaves out.

    def verify(
        self, sequences: list[Sequence], states: RoundStates, selection: Selection, draft_idle: bool
    ) -> Awaitable[dict[Sequence, Outcome]]:
        """Send the proposals now. A sequence without an outcome is in its prefill, is lost, or has failed."""
        for sequence in set(self._held).difference(sequences):
            sequence.target_state = sequence.target_state._replace(phase=Phase.CLOSED, spare_kv=0)
        self._held = sequences
        updates, proposals, draws, spans = [], [], {}, []
        for sequence in sequences:
            is_open = sequence.target_state.phase is not Phase.CLOSED
            updates.append(sequence.update(seen=len(sequence.tokens) if is_open else 0))
            proposals.append(selection.proposal(sequence.id))
            if sequence.rejects:
                draws[sequence.id] = states[sequence.id].tree.draws(chain(proposals[-1]))
            if timeline := sequence.tracker.timeline:
                spans.append(timeline.verifying(sequence.decoding))
        call = VerifyCall(tuple(updates), tuple(proposals), draft_idle, draws)
        return self._receive(sequences, call, self._caller.send(call, spans))

    async def release(self) -> None:
        """Close whatever the target holds. Its reply also tells the size of its KV store, and what it can verify."""
        if not self.target.down:
            await self.verify([], {}, Selection({}, 0.0), draft_idle=True)

    async def _receive(
        self, sequences: list[Sequence], call: VerifyCall, pending: Awaitable[VerifyReply]
    ) -> dict[Sequence, Outcome]:
        try:
            reply = await pending
        except Exception as error:
            await self._raise_if_down(error)
            _suspect(sequences, error)
            return {}
        self.verifies_trees = reply.verifies_trees
        verdicts = {(each.sequence, each.round): each for each in reply.verdicts}  # Another round's is stale.
        outcomes = {}
        for sequence, proposal in zip(sequences, call.proposals, strict=True):
            if outcome := _apply(verdicts.get((sequence.id, sequence.round)), sequence, proposal):
                outcomes[sequence] = outcome
        return outcomes

    async def _raise_if_down(self, error: Exception) -> None:
        try:
            if self._caller.unanswered:
                raise error
            await self._probe()
        except Exception:
            self._caller.mark_down(error, "every request fails", self._probe)
            raise TargetDownError(f"the target is down: {self.target.down}") from error
        logger.warning("a call to the target failed, so its sequences are tried one by one: %s", describe(error))

    async def _probe(self) -> None:
        await self._caller.send(VerifyCall((PROBE,), ((),)))
        await self._caller.send(VerifyCall())


def _suspect(sequences: list[Sequence], error: Exception) -> None:
    """Any of them may have broken the pass. A suspect runs alone, so the one that breaks it again is found."""
    for sequence in sequences:
        if sequence.target_state.suspect:
            sequence.fail(Ending.ERROR, f"the target failed on this request: {describe(error)}")
        sequence.target_state = TargetState(suspect=True, lost=sequence.target_state.lost)


def _apply(verdict: Verdict | None, sequence: Sequence, proposal: Proposal) -> Outcome | None:
    """Update the sequence's state in the target. A missing or impossible verdict counts as a lost sequence."""
    if verdict and verdict.outcome and _follows(verdict.outcome, proposal):
        sequence.target_state = TargetState(Phase.DECODE)
        return verdict.outcome
    if verdict and verdict.prefilling:
        sequence.target_state = sequence.target_state._replace(phase=Phase.PREFILL, spare_kv=verdict.spare_kv)
    elif verdict and verdict.error:
        sequence.fail(Ending.INVALID if verdict.invalid else Ending.ERROR, verdict.error)
    elif sequence.target_state.lost:  # This was the recompute, so another would fare no better.
        sequence.fail(Ending.ERROR, "the target lost the request twice in a row")
    else:
        sequence.target_state = TargetState(suspect=sequence.target_state.suspect, lost=True)
    return None


def _follows(outcome: Outcome, proposal: Proposal) -> bool:
    """Whether the outcome is a path of the proposal, and then a bonus token."""
    accepted = outcome.tokens[:-1]
    return bool(outcome.tokens) and any(path[: len(accepted)] == accepted for path in ((), *proposal))
