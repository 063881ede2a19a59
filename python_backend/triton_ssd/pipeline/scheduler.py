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
from triton_ssd.pipeline.telemetry.recorder import Ending, Recorder, Status
from triton_ssd.pipeline.telemetry.timeline import now
from triton_ssd.pipeline.telemetry.tracker import Times
from triton_ssd.pipeline.verifier import TargetDownError, Verifier
from triton_ssd.speculation.auto import Forecast, Round, Workload
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.messages import DraftCall, DraftReply, DraftRequest, Outcome, VerifyCall, VerifyReply
from triton_ssd.speculation.policy import Policy, RoundPlan
from triton_ssd.speculation.selection import RoundStates, Selection, draft_ahead, draft_while_waiting, select
from triton_ssd.speculation.stop_flag import StopFlag
from triton_ssd.text.tokens.detokenizer import Decode

logger = logging.getLogger(__name__)

_QUEUE_KEEP_ALIVES = 32  # A queue of any length sends no more keep-alives than this many running requests would.


class Scheduler:
    """Belongs to one event loop. Only `status` may be called from another thread."""

    def __init__(
        self,
        config: SchedulerConfig,
        decode: Decode,
        target: Callee[VerifyCall, VerifyReply],
        draft: Callee[DraftCall, DraftReply] | None,
        stop_flag: StopFlag,
        recorder: Recorder,
    ) -> None:
        """Without a draft, all nodes come from lookup."""
        self._config, self._decode, self._recorder = config, decode, recorder
        self._has_draft = draft is not None
        self._policy = Policy(config.cache_capacity)
        self._verifier = Verifier(Caller("target", target, config.target_timeout))
        draft_caller = Caller("draft", draft or _no_draft, config.draft_timeout)
        self._speculator = Speculator(draft_caller, stop_flag, self._policy.costs)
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
        sequence = Sequence(request, self._config, self._decode, self._recorder, self._indexer, calibration)
        if request.runs_no_model:
            sequence.finish(FinishReason.LENGTH)
        elif refusal := self._refusal(request) or self._make_room(request):
            sequence.fail(*refusal)
        else:
            self._enter(sequence, ticket or sequence.id)
        try:
            async for chunk in sequence.output.chunks(lambda: self._keep_alive_seconds(sequence, keep_alive)):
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
        target, draft = self._verifier.target, self._speculator.draft
        running = len(self._batch.running)
        waiting = max(0, len(self._batch) - running)
        expanded = sum(len(sequence.tree.expansions) for sequence in self._batch.running)
        return Status(running, waiting, draft.down, target.down, target.kv, draft.kv, expanded, self._forecast)

    async def _round(self, sequences: list[Sequence]) -> None:
        speculator, verifier = self._speculator, self._verifier
        later = asyncio.get_running_loop().call_soon  # Deferred work runs once the next calls are on their way.
        started = self._times()

        # 1. Plan: the policy gives the mode, and the price of time.
        plan = self._policy.plan(self._workload(sequences))
        states = before = {sequence.id: sequence.begin_round(plan, verifier.verifies_trees) for sequence in sequences}

        # 2. Select the best nodes of the kept trees as the proposals. If they are too few, it may pay to wait for more.
        room = self._batch.room_for_nodes()
        selection = select(states, plan.prices, room)
        if request := draft_while_waiting(states, selection, plan.prices):
            with speculator.waited:
                states = await speculator.grow(sequences, states, request, target_idle=True, since=now())
            selection = select(states, plan.prices, room)

        # 3. The target verifies, and meanwhile the draft grows the trees. On a CPU, the target borrows the cores of an
        # idle draft. The draft counts as idle during a prefill too, since its own prefill is much shorter.
        draft_idle = plan.work.prefills or plan.mode != Mode.SSD
        sent = now()
        verification = verifier.verify(sequences, states, selection, draft_idle)
        request = draft_ahead(states, selection.rows, plan.prices)
        growing = speculator.grow(sequences, states, request, target_idle=False, since=sent)
        later(self._report_start, sequences, before, states, selection, request, plan)
        outcomes = await verification

        # 4. Each outcome's node becomes the root. On a hit it is expanded already, with the next proposal below it.
        times = self._times()
        for sequence, outcome in outcomes.items():
            sequence.commit(outcome, times)
        states = await speculator.finish(growing)
        for sequence in sequences:
            sequence.end_round(states[sequence.id].tree, outcomes.get(sequence))

        # 5. Learn the sources' probabilities from the target's picks, and the prices from the round's times.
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
            tokens_left=sum(sequence.room_to_draft for sequence in in_auto),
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
            picks = states[sequence.id].tree.picks(outcome.tokens)
            sequence.calibration = sequence.calibration.learn(picks)
            self._policy.learn_picks(sequence.request.tenant, picks)
        if outcomes and not plan.work.prefills:  # A prefill says nothing of the prices.
            tokens = sum(len(outcome.tokens) for outcome in outcomes.values())
            rows, depth, cutoff = selection.rows, selection.depth, selection.cutoff
            latest = Round(plan.mode, len(states), tokens, rows, depth, cutoff, spent.elapsed, verification_seconds)
            self._policy.learn_round(plan, latest)

    async def _run(self) -> None:
        while self._batch:
            with self._failing_requests():
                if not self._batch.kv.total:  # The reply to an empty call tells the size of the target's store.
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
            each.tracker.proposed(before[each.id], states[each.id], selection.nodes[each.id], plan.forecast)
        capacity = self._config.cache_capacity
        if request.budget.width == capacity:  # If the step is narrower, time has limited it, and not the capacity.
            wanted = sum(min(len(each.nodes), each.width, capacity) for each in request.frontiers.values())
            self._recorder.crowded_out(max(0, wanted - capacity))
        if Mode.AUTO in plan.modes:
            self._forecast = plan.forecast

    def _report_end(self, states: RoundStates, outcomes: dict[Sequence, Outcome], spent: Times) -> None:
        for sequence, outcome in outcomes.items():
            kept = sequence.tree if sequence.room_to_draft > 0 and not sequence.ended else None
            sequence.tracker.rerooted(states[sequence.id], outcome.tokens, kept)
        if any(state.decoding for state in states.values()):
            self._recorder.round_ended(spent.elapsed, spent.verifier_bubble, spent.speculator_bubble)

    def _times(self) -> Times:
        target, draft = self._verifier.target, self._speculator.draft
        time = now()
        # What a call to the draft costs beyond its passes is overhead, even where the verification hides it.
        overhead = time - target.pass_seconds - self._speculator.waited.seconds + draft.overhead_seconds
        return Times(time, time - target.busy.seconds, time - draft.busy.seconds, overhead)

    def _keep_alive_seconds(self, sequence: Sequence, shortest: float | None) -> float | None:
        """The longer the queue is, the rarer are the keep-alives of the requests in it."""
        if shortest is None or sequence in self._batch.running:
            return shortest
        return shortest * (1 + self.status().waiting / _QUEUE_KEEP_ALIVES)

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
        """Return the refusal if the queue stays full. One tenant cannot keep the others out by filling it."""
        config = self._config
        if len(self._batch) < config.max_sequences + config.max_queue:
            return None
        refusal = Ending.UNAVAILABLE, f"the queue is full (--max-queue is {config.max_queue}); try again later"
        if displaced := self._batch.displaced_by(request.tenant):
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
