"""The whole pipeline in memory: the same parts as in Triton, with threads where it has processes."""

import asyncio
from functools import cache
from pathlib import Path

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.devices import Machine
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local import LocalDraft, LocalTarget
from triton_ssd.engines.plan import Capacity, plan_engine
from triton_ssd.engines.workers import DraftWorker, TargetWorker
from triton_ssd.pipeline.callee import ThreadCallee
from triton_ssd.pipeline.draft_link import DraftLink
from triton_ssd.pipeline.request import Chunk, Request
from triton_ssd.pipeline.scheduler import Scheduler, SchedulerConfig
from triton_ssd.pipeline.speculator import DraftSpeculator, NgramSpeculator
from triton_ssd.pipeline.verifier import Verifier
from triton_ssd.speculation.mailbox import Mailbox
from triton_ssd.speculation.messages import Mode

CAPACITY = Capacity(context=256, sequences=8, kv_tokens=4096)
TIMEOUT = 200


def plan(folder, engine="native", dtype="float32", role="target", capacity=CAPACITY):
    placements = Machine(Machine.detect().cores[:2]).place(None, None, has_draft=True)
    checkpoint = Checkpoint(Path(folder).name, Path(folder))
    return plan_engine(checkpoint, EngineName(engine), Dtype(dtype), placements[role == "draft"], capacity)


@cache
def decoder(folder, engine="native", dtype="float32", role="target"):
    """One for each role, because a decoder serves one thread."""
    return load_decoder(plan(folder, engine, dtype, role))


class NoText:
    def __init__(self, prompt):
        pass

    def add(self, tokens, last):
        return ""


class Pipeline:
    """`target` and `draft` are what the callees run. A test may wrap them, to watch or to disturb the calls."""

    def __init__(self, target_decoder, draft_decoder=None, *, branches=8, **config):
        self.mailbox = Mailbox()
        self.target = TargetWorker(LocalTarget(target_decoder))
        self.draft = draft_decoder and DraftWorker(LocalDraft(draft_decoder), self.mailbox)
        self._callees = [
            ThreadCallee("target", lambda call: self.target(call)),
            ThreadCallee("draft", lambda call: self.draft(call)),
        ]
        link = DraftLink(self._callees[1], self.mailbox)
        self.speculator = DraftSpeculator(link, branches) if draft_decoder else NgramSpeculator()
        defaults = {"mode": Mode.SSD, "lookahead": 4, "max_sequences": 8, "end_tokens": frozenset()}
        limits = {"max_context": target_decoder.max_context, "kv_tokens": 2048}
        config = SchedulerConfig(**defaults | limits | config)
        self.scheduler = Scheduler(config, self.speculator, Verifier(self._callees[0]), NoText)

    async def answer(self, request):
        chunks = [chunk async for chunk in self.scheduler.generate(request)]
        tokens = tuple(token for chunk in chunks for token in chunk.tokens)
        return Chunk("", tokens, len(request.prompt), chunks[-1].finish_reason, chunks[-1].stats)

    def run(self, *coroutines):
        """All at once. An exception takes the place of its result."""

        async def main():
            async with asyncio.timeout(TIMEOUT):
                results = await asyncio.gather(*coroutines, return_exceptions=True)
                await self.scheduler.drain()
                return results

        return asyncio.run(main())

    def generate(self, prompt, max_tokens, **options):
        (result,) = self.run(self.answer(Request(prompt, max_tokens, **options)))
        if isinstance(result, Exception):
            raise result
        return result
