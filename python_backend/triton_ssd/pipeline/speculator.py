"""The part of the orchestrator that talks to the draft. A draft that is down grows nothing, and nobody waits for it."""

import asyncio
import secrets
from collections.abc import Awaitable, Iterable

from triton_ssd.errors import GenerationError
from triton_ssd.pipeline.rpc import PROBE, Caller, Stopwatch
from triton_ssd.pipeline.sequence import Sequence
from triton_ssd.pipeline.telemetry.timeline import now
from triton_ssd.speculation.costs import Costs
from triton_ssd.speculation.growth import expand_once
from triton_ssd.speculation.messages import DraftCall, DraftReply, DraftRequest, DraftResult, SequenceId, Update
from triton_ssd.speculation.paths import MAX_LOOKAHEAD
from triton_ssd.speculation.selection import RoundStates
from triton_ssd.speculation.stop_flag import StopFlag


class Speculator:
    def __init__(self, caller: Caller[DraftCall, DraftReply], stop_flag: StopFlag, costs: Costs) -> None:
        self.draft = caller.state
        self.waited = Stopwatch()  # while a round waits for the draft
        self._caller, self._stop_flag, self._costs = caller, stop_flag, costs
        self._number = secrets.randbits(62)  # unlike any that an earlier orchestrator left in the stop flag
        self._seen: dict[SequenceId, int] = {}  # how many tokens of each sequence the draft holds
        self._latest: asyncio.Future[RoundStates] | None = None

    def grow(
        self, running: list[Sequence], states: RoundStates, request: DraftRequest, target_idle: bool, since: float
    ) -> asyncio.Future[RoundStates]:
        """Send the call now, with the tokens that the draft lacks. It closes sequences that are not running.

        All the time from the moment `since` until the trees have grown counts as the call's.
        """
        seen = {sequence.id: self._seen[sequence.id] for sequence in running if sequence.id in self._seen}
        some_ended, self._seen = len(seen) < len(self._seen), seen
        if self.draft.down or not (request.frontiers or some_ended):
            self._latest = asyncio.get_running_loop().create_future()
            self._latest.set_result(states)
            return self._latest
        named = [sequence for sequence in running if sequence.id in request.frontiers]
        updates = [sequence.update(seen.get(sequence.id, 0)) for sequence in named]
        seen |= {update.sequence: update.length for update in updates}
        spans = [
            timeline.drafting(each.decoding, target_idle, len(request.frontiers[each.id].nodes), request.budget.steps)
            for each in named
            if (timeline := each.record.timeline)
        ]
        call = self._call(seen, updates, request, target_idle)
        catches_up = any(len(each.tail) > MAX_LOOKAHEAD + 1 for each in updates)
        timed_since = since if all(each.decoding for each in running) and not catches_up else None
        self._latest = asyncio.create_task(self._added(states, call, self._caller.send(call, spans), timed_since))
        return self._latest

    def backlog(self, sequences: list[Sequence]) -> int:
        """How many of their tokens the draft would have to prefill before its next step."""
        tokens = 0
        for sequence in sequences:
            if sequence.id not in self._seen:  # What the target had cached, the draft is likely to have cached too.
                tokens += len(sequence.tokens) - sequence.cached_tokens
            elif (unseen := len(sequence.tokens) - self._seen[sequence.id]) > MAX_LOOKAHEAD + 1:
                tokens += unseen
        return tokens

    async def finish(self, growing: asyncio.Future[RoundStates]) -> RoundStates:
        """The outcomes are in, so the draft stops after the step that it is in."""
        self._stop_flag.set(self._number)
        with self.waited:
            return await growing

    async def release(self) -> None:
        """No sequence is left: free everything."""
        if self._latest:
            await self.finish(self._latest)
        await self.grow([], {}, DraftRequest(), target_idle=True, since=now())

    def _call(
        self, live: Iterable[SequenceId], updates: Iterable[Update], request: DraftRequest, target_idle: bool = False
    ) -> DraftCall:
        self._number += 1
        return DraftCall(self._number, tuple(live), tuple(updates), request, target_idle)

    async def _added(
        self, states: RoundStates, call: DraftCall, pending: Awaitable[DraftReply], since: float | None
    ) -> RoundStates:
        """A call without `since` is not timed, because a prefill takes longer than a step."""
        try:
            reply = await pending
            result = _checked(reply.result)
        except Exception as error:
            # A slow draft keeps what it has read, or it might never get through a long prompt.
            if not self._caller.unanswered:
                self._seen = {}
            self._caller.mark_down(error, "requests go on without it", self._probe)
            return states
        for sequence in reply.lost:
            self._seen.pop(sequence, None)
        states = {sequence: state.add(result, sequence) for sequence, state in states.items()}
        if since is not None and result.steps > 0 and (rows := sum(map(len, result.expansions.values()))):
            seconds = reply.pass_seconds, now() - since
            self._costs.learn_steps(rows, result.steps, *seconds, overlapped=not call.target_idle)
        return states

    async def _probe(self) -> None:
        if not self._seen:
            call = self._call([PROBE.sequence], [PROBE], expand_once({PROBE.sequence: [()]}))
            _checked((await self._caller.send(call)).result)
        live = None
        while live != self._seen.keys():  # A sequence may end during the call, and no other call would close it.
            live = set(self._seen)
            _checked((await self._caller.send(self._call(live, [], DraftRequest()))).result)


def _checked(result: DraftResult) -> DraftResult:
    if not all(expansion.plausible for own in result.expansions.values() for expansion in own.values()):
        raise GenerationError("its probabilities cannot be true")
    return result
