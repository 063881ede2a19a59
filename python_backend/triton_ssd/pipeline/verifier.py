"""The part of the orchestrator that talks to the target."""

import asyncio
import time
from collections.abc import Awaitable

from triton_ssd.pipeline.callee import Callee
from triton_ssd.pipeline.sequence import Sequence
from triton_ssd.speculation.messages import Outcome, SequenceId, VerifyCall, VerifyReply


class Verifier:
    def __init__(self, target: Callee[VerifyCall, VerifyReply]) -> None:
        self.busy_seconds = 0.0  # with a call in flight, in total
        self._target = target
        self._held: set[SequenceId] = set()  # what the target has open

    def verify(self, sequences: list[Sequence], draft_idle: bool) -> Awaitable[dict[SequenceId, Outcome]]:
        """Send the sequences' proposals now. One that gets no outcome has failed, or will be recomputed."""
        updates = [sequence.update(len(sequence.tokens) if sequence.id in self._held else 0) for sequence in sequences]
        call = VerifyCall(tuple(updates), tuple(sequence.proposal.tokens for sequence in sequences), draft_idle)
        self._held = set()
        return self._outcomes(sequences, call, time.perf_counter(), self._target(call))

    async def release(self) -> None:
        """Close whatever the target still holds."""
        if self._held:
            await self.verify([], draft_idle=True)

    async def _outcomes(
        self, sequences: list[Sequence], call: VerifyCall, sent: float, reply: asyncio.Future[VerifyReply]
    ) -> dict[SequenceId, Outcome]:
        verdicts = {(verdict.sequence, verdict.round): verdict for verdict in (await reply).verdicts}
        self.busy_seconds += time.perf_counter() - sent
        outcomes = {}
        for sequence, update in zip(sequences, call.updates, strict=True):
            verdict = verdicts.get((sequence.id, sequence.round))  # One for another round is stale.
            if verdict and verdict.outcome:
                outcomes[sequence.id] = verdict.outcome
            elif verdict and verdict.error:
                sequence.fail(verdict.error)
            elif update.opens:  # This was the recompute, so another would fare no better.
                sequence.fail("the target gave no outcome for a sequence that it had just been sent")
        self._held = set(outcomes)
        return outcomes
