"""The orchestrator's main loop. `_round` is the whole of SSD; `sd` and `ar` are the same steps with less to do."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager

from triton_ssd.pipeline.batch import Batch
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.pipeline.observer import Ending, Observer, Status
from triton_ssd.pipeline.request import Chunk, FinishReason, Request
from triton_ssd.pipeline.sequence import Sequence
from triton_ssd.pipeline.speculator import Speculator
from triton_ssd.pipeline.timing import Times
from triton_ssd.pipeline.verifier import TargetDownError, Verifier
from triton_ssd.speculation.messages import Proposal
from triton_ssd.text.detokenizer import Decode

logger = logging.getLogger(__name__)

_QUEUE_KEEP_ALIVES = 32  # A queue of any length sends at most as many as this many running requests.


class Scheduler:
    """Belongs to one event loop. Only `status` may be called from another thread."""

    def __init__(
        self, config: SchedulerConfig, speculator: Speculator, verifier: Verifier, decode: Decode, observer: Observer
    ) -> None:
        self._config, self._speculator, self._verifier = config, speculator, verifier
        self._decode, self._observer = decode, observer
        self._batch = Batch(config.max_sequences)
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
        sequence = Sequence(request, self._config, self._decode, self._observer)
        if refusal := self._refusal(request):
            sequence.fail(*refusal)
        else:
            self._enter(sequence, ticket or sequence.id)
        try:
            async for chunk in sequence.answer.chunks(lambda: keep_alive and self._stretched(keep_alive, sequence)):
                yield chunk
        finally:
            sequence.finish(FinishReason.CANCELLED)

    def cancel(self, ticket: str) -> None:
        """The request's last chunk comes at once. The models drop it in the next round."""
        if sequence := self._tickets.get(ticket):
            sequence.finish(FinishReason.CANCELLED)

    def abort(self, reason: str) -> None:
        """End every request, running or waiting, with a GenerationError."""
        for sequence in self._batch.sequences:
            sequence.fail(Ending.ERROR, reason)

    def stop_admission(self) -> None:
        self._admitting = False

    async def drain(self) -> None:
        """Wait until no request is left and the engines hold nothing."""
        if self._loop:
            await asyncio.shield(self._loop)

    def status(self) -> Status:
        target, draft, running = self._verifier.target, self._speculator.draft, len(self._batch.running)
        waiting, branches = max(0, len(self._batch) - running), len(self._speculator.branches.cache)
        states = draft.down, target.down, target.kv, draft.kv
        return Status(running, waiting, *states, branches, self._speculator.choice)

    async def _round(self, sequences: list[Sequence]) -> None:
        proposals = await self._speculator.propose(sequences)  # On a hit, this is a lookup.
        for sequence in sequences:
            sequence.propose(proposals.get(sequence.id, Proposal()))
        verification = self._verifier.verify(sequences, self._speculator.draft_idles(sequences))
        self._speculator.speculate(sequences)  # The draft works while the target verifies.
        outcomes = await verification
        settled, times = {}, self._times()
        for sequence in sequences:
            if outcome := outcomes.get(sequence.id):
                key = sequence.key(outcome)  # while it is still in this round
                settled[sequence] = key, sequence.advance(outcome, times)
        self._speculator.settle(settled)

    async def _run(self) -> None:
        """Rounds for as long as there are requests. Then both models are told to free everything."""
        while self._batch:
            with self._failing_requests():
                if not self._batch.kv.total:  # An empty call finds it out.
                    await self._verifier.release()
                    self._batch.set_kv(self._verifier.target.kv)
                while sequences := self._batch.choose():
                    with self._observed(sequences):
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

    @contextmanager
    def _observed(self, sequences: list[Sequence]) -> Iterator[None]:
        decoding, start = any(sequence.decoding for sequence in sequences), self._times()
        yield
        if decoding:
            spent = self._times().since(start)
            self._observer.round_ended(spent.elapsed, spent.verifier_bubble, spent.speculator_bubble)

    def _times(self) -> Times:
        target, draft, now = self._verifier.target, self._speculator.draft, time.perf_counter()
        # What a call to the draft costs beyond its passes is overhead, even where the target hides it.
        overhead = now - target.pass_seconds - self._speculator.waited.seconds + draft.busy.seconds - draft.pass_seconds
        return Times(now, now - target.busy.seconds, now - draft.busy.seconds, overhead)

    def _stretched(self, keep_alive: float, sequence: Sequence) -> float:
        """Keep-alives are rarer in a long queue."""
        waiting = 0 if sequence in self._batch.running else self.status().waiting
        return keep_alive * (1 + waiting / _QUEUE_KEEP_ALIVES)

    def _refusal(self, request: Request) -> tuple[Ending, str] | None:
        config, length = self._config, len(request.prompt)
        if not 0 < length < config.max_context:
            return Ending.INVALID, f"the prompt has {length} tokens; allowed are 1 to {config.max_context - 1}"
        if (request.lookahead or 0) > (most := config.max_lookahead):
            return Ending.INVALID, f"num_draft_tokens: expected at most {most}, which the server's --lookahead fixes"
        if not self._admitting:
            return Ending.UNAVAILABLE, "the server is stopping"
        if cause := self._verifier.target.down:
            return Ending.UNAVAILABLE, f"the target is down: {cause}"
        if len(self._batch) >= config.max_sequences + config.max_queue:
            return Ending.UNAVAILABLE, f"the queue is full (--max-queue is {config.max_queue}); try again later"
        return None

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
