"""The orchestrator's main loop. `_round` is the whole of SSD; `sd` and `ar` are the same steps with less to do."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import NoReturn

from triton_ssd.pipeline.batch import Batch
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.pipeline.lookup import Indexer
from triton_ssd.pipeline.request import Chunk, FinishReason, Request
from triton_ssd.pipeline.rpc import Callee, Caller
from triton_ssd.pipeline.sequence import Sequence
from triton_ssd.pipeline.speculator import Speculator
from triton_ssd.pipeline.telemetry.observer import Ending, Observer, Status
from triton_ssd.pipeline.telemetry.record import Times
from triton_ssd.pipeline.telemetry.timeline import now
from triton_ssd.pipeline.verifier import TargetDownError, Verifier
from triton_ssd.speculation.auto import Forecast, Round, Workload
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.messages import DraftCall, DraftReply, DraftRequest, Outcome, VerifyCall, VerifyReply
from triton_ssd.speculation.policy import Policy, RoundPlan
from triton_ssd.speculation.selection import RoundStates, Selection, draft_ahead, draft_while_waiting, select
from triton_ssd.speculation.stop_flag import StopFlag
from triton_ssd.text.tokens.detokenizer import Decode

logger = logging.getLogger(__name__)

_QUEUE_KEEP_ALIVES = 32  # A queue of any length sends at most as many as this many running requests.


class Scheduler:
    """Belongs to one event loop. Only `status` may be called from another thread."""

    def __init__(
        self,
        config: SchedulerConfig,
        decode: Decode,
        target: Callee[VerifyCall, VerifyReply],
        draft: Callee[DraftCall, DraftReply] | None,
        stop_flag: StopFlag,
        observer: Observer,
    ) -> None:
        """Without a draft, all nodes come from prompt lookup."""
        self._config, self._decode, self._observer, self._has_draft = config, decode, observer, draft is not None
        self._policy = Policy(config.cache_capacity)
        self._verifier = Verifier(Caller("target", target, config.target_timeout))
        self._speculator = Speculator(
            Caller("draft", draft or _no_draft, config.draft_timeout), stop_flag, self._policy.costs
        )
        self._forecast: Forecast | None = None  # the latest in `auto` mode
        self._batch = Batch(config.max_sequences)
        self._indexer = Indexer(config.lookup_memory)
        self._tickets: dict[str, Sequence] = {}
        self._admitting = True
        self._loop: asyncio.Task[None] | None = None

    async def generate(
        self, request: Request, ticket: str | None = None, keep_alive: float | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """A chunk for each round of a streamed request, or one for the whole answer. Closing the generator ends it.

        `ticket` is a unique name for `cancel`. After `keep_alive` seconds without a chunk, there is an empty one.
        Raises RequestError, UnavailableError or GenerationError.
        """
        calibration = self._policy.calibration(request.tenant)
        sequence = Sequence(request, self._config, self._decode, self._observer, self._indexer, calibration)
        if request.runs_no_model:
            sequence.finish(FinishReason.LENGTH)
        elif refusal := self._refusal(request) or self._make_room(request):
            sequence.fail(*refusal)
        else:
            self._enter(sequence, ticket or sequence.id)
        try:
            async for chunk in sequence.output.chunks(lambda: keep_alive and self._stretched(keep_alive, sequence)):
                yield chunk
        finally:
            sequence.finish(FinishReason.CANCELLED)

    def cancel(self, ticket: str) -> None:
        """The request's last chunk comes at once. The models drop it in the next round."""
        if sequence := self._tickets.get(ticket):
            sequence.finish(FinishReason.CANCELLED)

    def abort(self, reason: str) -> None:
        """End every request. A queued one cannot be the cause, so it is unavailable, and may be tried elsewhere."""
        for sequence in self._batch.sequences:
            sequence.fail(Ending.UNAVAILABLE if self._batch.is_queued(sequence) else Ending.ERROR, reason)

    def stop_admission(self) -> None:
        self._admitting = False

    async def drain(self) -> None:
        """Wait until no request is left and the engines hold nothing."""
        if self._loop:
            await asyncio.shield(self._loop)

    def status(self) -> Status:
        target, draft, running = self._verifier.target, self._speculator.draft, len(self._batch.running)
        expanded = sum(len(sequence.tree.expansions) for sequence in self._batch.running)
        states = draft.down, target.down, target.kv, draft.kv
        return Status(running, max(0, len(self._batch) - running), *states, expanded, self._forecast)

    async def _round(self, sequences: list[Sequence]) -> None:
        speculator, verifier, started = self._speculator, self._verifier, self._times()
        later = asyncio.get_running_loop().call_soon  # It runs a step once the next calls are on their way.
        plan, room = self._policy.plan(self._workload(sequences)), self._batch.room_for_nodes()

        # The proposal is the best nodes of the kept trees. If they are too few, it may pay to wait for more.
        states = before = {sequence.id: sequence.begin_round(plan, verifier.verifies_trees) for sequence in sequences}
        selection = select(states, plan.prices, room)
        if request := draft_while_waiting(states, selection, plan.prices):
            with speculator.waited:
                states = await speculator.grow(sequences, states, request, target_idle=True, since=now())
            selection = select(states, plan.prices, room)

        # The draft grows the trees while the target verifies. Its prefills are too short to be given cores.
        draft_idle = plan.work.prefills or plan.mode != Mode.SSD
        sent, verification = now(), verifier.verify(sequences, states, selection, draft_idle)
        request = draft_ahead(states, selection.rows, plan.prices)
        growing = speculator.grow(sequences, states, request, target_idle=False, since=sent)
        later(self._report_start, sequences, before, states, selection, request, plan)
        outcomes = await verification

        # Each outcome's node becomes the root. On a hit it is expanded already, and the next proposal hangs below it.
        times = self._times()
        for sequence, outcome in outcomes.items():
            sequence.commit(outcome, times)
        states = await speculator.finish(growing)
        for sequence in sequences:
            sequence.end_round(states[sequence.id].tree, outcomes.get(sequence))

        # The target's picks teach the sources their probabilities, and the round's times teach the policy its prices.
        spent = self._times().since(started)
        later(self._learn, states, outcomes, selection, plan, spent, verifier.target.latest_seconds)
        later(self._report_end, states, outcomes, spent)

    def _workload(self, sequences: list[Sequence]) -> Workload:
        in_auto = [sequence for sequence in sequences if sequence.mode == Mode.AUTO]
        return Workload(
            batch=len(sequences),
            modes={sequence.mode for sequence in sequences},
            has_draft=self._has_draft and not self._speculator.draft.down,
            prefills=not all(sequence.decoding for sequence in sequences),
            backlog=self._speculator.backlog(in_auto),
            tokens_left=sum(sequence.tokens_left for sequence in in_auto),
        )

    def _learn(
        self,
        states: RoundStates,
        outcomes: dict[Sequence, Outcome],
        selection: Selection,
        plan: RoundPlan,
        spent: Times,
        verification_seconds: float,
    ) -> None:
        for sequence, outcome in outcomes.items():
            sequence.learn_picks(states[sequence.id].tree, outcome.tokens)
            self._policy.learn_picks(sequence.request.tenant, states[sequence.id].tree, outcome.tokens)
        if outcomes and not plan.work.prefills:  # A prefill says nothing of the prices.
            tokens = sum(len(outcome.tokens) for outcome in outcomes.values())
            sizes = len(states), tokens, selection.rows, selection.depth, selection.cutoff
            self._policy.learn_round(plan, Round(plan.mode, *sizes, spent.elapsed, verification_seconds))

    async def _run(self) -> None:
        """Rounds for as long as there are requests. Then both models are told to free everything."""
        while self._batch:
            with self._failing_requests():
                if not self._batch.kv.total:  # An empty call finds it out.
                    await self._verifier.release()
                    self._batch.set_kv(self._verifier.target.kv)
                while sequences := self._batch.choose():
                    await self._round(sequences)
            with self._failing_requests():
                await self._speculator.release()
                await self._verifier.release()

    @contextmanager
    def _failing_requests(self) -> Iterator[None]:
        """Whatever breaks, no client may be left waiting."""
        try:
            yield
        except TargetDownError as error:
            self.abort(str(error))
        except Exception as error:
            logger.exception("a round failed")
            for sequence in self._batch.running or self._batch.sequences:
                sequence.fail(Ending.ERROR, f"the round failed: {error}")

    def _report_start(
        self,
        sequences: list[Sequence],
        before: RoundStates,
        states: RoundStates,
        selection: Selection,
        request: DraftRequest,
        plan: RoundPlan,
    ) -> None:
        for each in sequences:
            each.record.proposed(before[each.id], states[each.id], selection.nodes[each.id], plan.forecast)
        if (capacity := self._config.cache_capacity) == request.budget.width:  # A narrower step is the rule's choice.
            wanted = sum(min(len(each.nodes), each.width, capacity) for each in request.frontiers.values())
            self._observer.crowded_out(max(0, wanted - capacity))
        self._forecast = plan.forecast if Mode.AUTO in plan.modes else self._forecast

    def _report_end(self, states: RoundStates, outcomes: dict[Sequence, Outcome], spent: Times) -> None:
        for sequence, outcome in outcomes.items():
            kept = sequence.tree if sequence.tokens_left > 0 and not sequence.ended else None
            sequence.record.rerooted(states[sequence.id], outcome.tokens, kept)
        if any(state.decoding for state in states.values()):
            self._observer.round_ended(spent.elapsed, spent.verifier_bubble, spent.speculator_bubble)

    def _times(self) -> Times:
        target, draft, waited, time = self._verifier.target, self._speculator.draft, self._speculator.waited, now()
        # What a call to the draft costs beyond its passes is overhead, even where the target hides it.
        overhead = time - target.pass_seconds - waited.seconds + draft.overhead_seconds
        return Times(time, time - target.busy.seconds, time - draft.busy.seconds, overhead)

    def _stretched(self, keep_alive: float, sequence: Sequence) -> float:
        """Keep-alives are rarer in a long queue."""
        waiting = 0 if sequence in self._batch.running else self.status().waiting
        return keep_alive * (1 + waiting / _QUEUE_KEEP_ALIVES)

    def _refusal(self, request: Request) -> tuple[Ending, str] | None:
        config, length = self._config, len(request.prompt)
        if request.scores_prompt and not config.scores_prompts:
            return Ending.INVALID, "return_prompt_log_probs: the target's engine cannot give the prompt's logprobs"
        if not 0 < length < config.max_context:
            return Ending.INVALID, f"the prompt has {length} tokens; allowed are 1 to {config.max_context - 1}"
        if (request.lookahead or 0) > (most := config.max_lookahead):
            return Ending.INVALID, f"num_draft_tokens: expected at most {most}, which the server's --lookahead fixes"
        if not self._admitting:
            return Ending.UNAVAILABLE, "the server is stopping"
        if cause := self._verifier.target.down:
            return Ending.UNAVAILABLE, f"the target is down: {cause}"
        return None

    def _make_room(self, request: Request) -> tuple[Ending, str] | None:
        """Returns the refusal if the queue stays full. One tenant cannot keep the others out by filling it."""
        config = self._config
        if len(self._batch) < config.max_sequences + config.max_queue:
            return None
        refusal = Ending.UNAVAILABLE, f"the queue is full (--max-queue is {config.max_queue}); try again later"
        if displaced := self._batch.giving_way_to(request.tenant):
            displaced.fail(*refusal)
            return None
        return refusal

    def _enter(self, sequence: Sequence, ticket: str) -> None:
        seconds = self._config.request_timeout
        late = f"the request passed its deadline of {seconds:g} s (the server's --request-timeout)"
        deadline = asyncio.get_running_loop().call_later(seconds, sequence.fail, Ending.DEADLINE, late)
        sequence.on_end.callback(deadline.cancel)
        self._tickets[ticket] = sequence
        sequence.on_end.callback(self._tickets.pop, ticket, None)
        self._batch.add(sequence)
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._run())


def _no_draft(call: DraftCall) -> NoReturn:
    raise AssertionError("the plan gives no work to a draft that is not there")
