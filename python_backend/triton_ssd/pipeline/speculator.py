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

_MOST_ROUND_TOKENS = MAX_LOOKAHEAD + 1  # A draft that lacks more of a sequence's tokens than this has to prefill.


class Speculator:
    def __init__(self, caller: Caller[DraftCall, DraftReply], stop_flag: StopFlag, costs: Costs) -> None:
        self.draft = caller.state
        self.waited = Stopwatch()  # It runs while a round waits for the draft.
        self._caller, self._stop_flag, self._costs = caller, stop_flag, costs
        self._number = secrets.randbits(62)  # of the latest call. An earlier orchestrator's may be in the stop flag.
        self._seen: dict[SequenceId, int] = {}  # how many tokens of each sequence the draft holds
        self._latest: asyncio.Future[RoundStates] | None = None

    def grow(
        self, running: list[Sequence], states: RoundStates, request: DraftRequest, target_idle: bool, since: float
    ) -> asyncio.Future[RoundStates]:
        """Send the call now, with the tokens that the draft lacks. The result has the grown trees.

        The call also closes sequences that are no longer running. The cost model times it from the moment `since`.
        """
        held = len(self._seen)
        self._seen = {each.id: self._seen[each.id] for each in running if each.id in self._seen}
        some_ended = len(self._seen) < held
        if self.draft.down or not (request.frontiers or some_ended):
            self._latest = asyncio.get_running_loop().create_future()
            self._latest.set_result(states)
            return self._latest

        updates, spans = [], []
        for sequence in running:
            if frontier := request.frontiers.get(sequence.id):
                updates.append(sequence.update(self._seen.get(sequence.id, 0)))
                self._seen[sequence.id] = len(sequence.tokens)
                if timeline := sequence.tracker.timeline:
                    nodes = len(frontier.nodes)
                    spans.append(timeline.drafting(sequence.decoding, target_idle, nodes, request.budget.steps))
        call = self._call(self._seen, updates, request, target_idle)
        pending = self._caller.send(call, spans)
        # A call with a prefill in it says nothing of what a step costs.
        timed = all(each.decoding for each in running) and all(len(each.tail) <= _MOST_ROUND_TOKENS for each in updates)
        self._latest = asyncio.create_task(self._receive(states, call, pending, since if timed else None))
        return self._latest

    def backlog(self, sequences: list[Sequence]) -> int:
        """How many of their tokens the draft would have to prefill before its next step."""
        tokens = 0
        for sequence in sequences:
            if sequence.id not in self._seen:  # What the target had cached, the draft is likely to have cached too.
                tokens += len(sequence.tokens) - sequence.cached_tokens
            elif (unseen := len(sequence.tokens) - self._seen[sequence.id]) > _MOST_ROUND_TOKENS:
                tokens += unseen
        return tokens

    async def finish(self, growing: asyncio.Future[RoundStates]) -> RoundStates:
        """Tell the draft to stop after the step that it is in, and wait for the trees."""
        self._stop_flag.set(self._number)
        with self.waited:
            return await growing

    async def release(self) -> None:
        if self._latest:
            await self.finish(self._latest)
        await self.grow([], {}, DraftRequest(), target_idle=True, since=now())

    def _call(
        self, live: Iterable[SequenceId], updates: Iterable[Update], request: DraftRequest, target_idle: bool = False
    ) -> DraftCall:
        self._number += 1
        return DraftCall(self._number, tuple(live), tuple(updates), request, target_idle)

    async def _receive(
        self, states: RoundStates, call: DraftCall, pending: Awaitable[DraftReply], since: float | None
    ) -> RoundStates:
        """Add the reply's nodes to the trees. Without `since`, the call is not timed."""
        try:
            reply = await pending
            result = _checked(reply.result)
        except Exception as error:
            # A draft that is only slow keeps what it has prefilled, or it might never get through a long prompt.
            if not self._caller.unanswered:
                self._seen = {}
            self._caller.mark_down(error, "requests go on without it", self._probe)
            return states
        for sequence in reply.lost:
            self._seen.pop(sequence, None)
        states = {
            sequence: state._replace(tree=state.tree.add(result.expansions.get(sequence, {})))
            for sequence, state in states.items()
        }
        rows = sum(map(len, result.expansions.values()))
        if since is not None and result.steps > 0 and rows:
            overlapped = not call.target_idle
            self._costs.learn_steps(rows, result.steps, reply.pass_seconds, now() - since, overlapped)
        return states

    async def _probe(self) -> None:
        """Raise unless the draft works again, and close the sequences that ended while it was down."""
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
