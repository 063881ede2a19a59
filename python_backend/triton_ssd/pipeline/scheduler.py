"""The orchestrator's main loop. `_round` is the whole of SSD; `sd` and `ar` are the same steps with less to do."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from triton_ssd.errors import GenerationError, RequestError
from triton_ssd.pipeline.request import Chunk, Request
from triton_ssd.pipeline.sequence import Detokenizer, Sequence
from triton_ssd.pipeline.speculator import Speculator
from triton_ssd.pipeline.verifier import Verifier
from triton_ssd.speculation.messages import Mode, Proposal, Tokens

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SchedulerConfig:
    mode: Mode
    lookahead: int
    max_sequences: int
    max_context: int  # for one sequence
    kv_tokens: int  # for all running ones together
    end_tokens: frozenset[int]


class Scheduler:
    def __init__(
        self,
        config: SchedulerConfig,
        speculator: Speculator,
        verifier: Verifier,
        new_detokenizer: Callable[[Tokens], Detokenizer],
    ) -> None:
        self._config, self._speculator, self._verifier = config, speculator, verifier
        self._new_detokenizer = new_detokenizer
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._loop: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """One chunk for each round. Closing the generator ends the work."""
        sequence = self._new_sequence(request)
        self._waiting.append(sequence)
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._run())
        try:
            while True:
                chunk = await sequence.chunks.get()
                if isinstance(chunk, GenerationError):
                    raise chunk
                yield chunk
                if chunk.finish_reason:
                    return
        finally:
            sequence.finished = True

    async def drain(self) -> None:
        """Wait until no request is left and the engines hold nothing."""
        if self._loop:
            await self._loop

    async def _round(self, sequences: list[Sequence]) -> None:
        proposals = await self._speculator.propose(sequences)  # On a hit, this is a lookup.
        for sequence in sequences:
            sequence.propose(proposals.get(sequence.id, Proposal()))
        verification = self._verifier.verify(sequences, self._speculator.idles(sequences))
        self._speculator.speculate(sequences)  # The draft works while the target verifies.
        outcomes = await verification
        settled = {}
        for sequence in sequences:
            if outcome := outcomes.get(sequence.id):
                key = sequence.key(outcome)
                settled[key] = sequence.advance(outcome, self._verifier.busy_seconds)
        self._speculator.observe(settled)

    async def _run(self) -> None:
        while self._waiting or self._running:
            self._admit()
            try:
                if self._running:
                    await self._round(self._running)
                else:
                    await self._speculator.release()
                    await self._verifier.release()
            except Exception as error:  # Whatever broke, no client may be left waiting.
                logger.exception("a round failed")
                for sequence in self._running:
                    sequence.fail(f"the round failed: {error}")

    def _admit(self) -> None:
        """First come, first served. Each sequence reserves its longest length, so KV cannot run out."""
        self._running = [sequence for sequence in self._running if not sequence.finished]
        while self._waiting and len(self._running) < self._config.max_sequences:
            if sum(sequence.max_length for sequence in (*self._running, self._waiting[0])) > self._config.kv_tokens:
                break
            if not (sequence := self._waiting.popleft()).finished:
                self._running.append(sequence)

    def _new_sequence(self, request: Request) -> Sequence:
        config = self._config
        if not 0 < len(request.prompt) < config.max_context:
            raise RequestError(
                f"the prompt has {len(request.prompt)} tokens; allowed are 1 to {config.max_context - 1}"
            )
        return Sequence(
            request,
            mode=request.mode or config.mode,
            lookahead=request.lookahead or config.lookahead,
            max_context=config.max_context,
            end_tokens=config.end_tokens,
            detokenizer=self._new_detokenizer(request.prompt),
        )
