"""The part of the orchestrator that talks to the target."""

import logging
from collections.abc import Awaitable

from triton_ssd.errors import GenerationError
from triton_ssd.pipeline.caller import PROBE, Caller, describe
from triton_ssd.pipeline.observer import Ending
from triton_ssd.pipeline.sequence import Phase, Sequence
from triton_ssd.speculation.evidence import Evidence
from triton_ssd.speculation.messages import Outcome, SequenceId, Verdict, VerifyCall, VerifyReply

logger = logging.getLogger(__name__)


class TargetDownError(GenerationError):
    """No request can go on."""


class Verifier:
    def __init__(self, caller: Caller[VerifyCall, VerifyReply], evidence: Evidence) -> None:
        self.target = caller.state
        self._caller, self._evidence = caller, evidence

    def verify(self, sequences: list[Sequence], draft_idle: bool) -> Awaitable[dict[SequenceId, Outcome]]:
        """Send the proposals now. A sequence that gets no outcome is being read, will be recomputed, or has failed."""
        updates = tuple(each.update(0 if each.phase is Phase.CLOSED else len(each.tokens)) for each in sequences)
        draws = {sequence.id: sequence.draws for sequence in sequences if sequence.draws}
        call = VerifyCall(updates, tuple(sequence.proposal.tokens for sequence in sequences), draft_idle, draws)
        spans = [
            timeline.verifying(each.decoding, len(each.proposal.tokens))
            for each in sequences
            if (timeline := each.record.timeline)
        ]
        return self._outcomes(sequences, call, self._caller.send(call, spans))

    async def release(self) -> None:
        """Close whatever the target holds. Its reply also tells the size of its KV store."""
        if not self.target.down:
            await self.verify([], draft_idle=True)

    async def _outcomes(
        self, sequences: list[Sequence], call: VerifyCall, pending: Awaitable[VerifyReply]
    ) -> dict[SequenceId, Outcome]:
        try:
            verdicts = {(verdict.sequence, verdict.round): verdict for verdict in (await pending).verdicts}
        except Exception as error:
            await self._survive(error)
            _suspect(sequences, error)
            return {}
        if sequences and all(sequence.decoding for sequence in sequences):
            rows = sum(len(proposal) + 1 for proposal in call.proposals)
            self._evidence.verified(rows, self.target.latest_seconds, overlapped=not call.draft_idle)
        # A verdict for another round is stale.
        outcomes = {each.id: _read(each, verdicts.get((each.id, each.round))) for each in sequences}
        return {sequence: outcome for sequence, outcome in outcomes.items() if outcome}

    async def _survive(self, error: Exception) -> None:
        """After a failed call, find out whether the target still works."""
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
        if sequence.suspect:
            sequence.fail(Ending.ERROR, f"the target failed on this request: {describe(error)}")
        sequence.phase, sequence.suspect = Phase.CLOSED, True


def _read(sequence: Sequence, verdict: Verdict | None) -> Outcome | None:
    if verdict and verdict.outcome and 0 <= verdict.outcome.accepted <= len(sequence.proposal.tokens):
        sequence.phase, sequence.suspect, sequence.lost = Phase.DECODING, False, False
        return verdict.outcome
    if verdict and verdict.reading:
        sequence.phase, sequence.spare_kv = Phase.READING, verdict.spare_kv
    elif verdict and verdict.error:
        sequence.fail(Ending.ERROR, verdict.error)
    elif sequence.lost:  # This was the recompute, so another would fare no better.
        sequence.fail(Ending.ERROR, "the target lost the request twice in a row")
    else:
        sequence.phase, sequence.lost = Phase.CLOSED, True
    return None
