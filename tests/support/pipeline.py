"""The whole pipeline in memory: the same parts as in Triton, with threads where it has processes."""

import asyncio
import weakref
from dataclasses import fields, replace
from functools import cache
from pathlib import Path

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local.draft import LocalDraft
from triton_ssd.engines.local.target import LocalTarget
from triton_ssd.engines.planning.capacity import Capacity
from triton_ssd.engines.planning.devices import Machine
from triton_ssd.engines.planning.plan import plan_engine
from triton_ssd.engines.workers import DraftWorker, TargetWorker
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.pipeline.request import Request
from triton_ssd.pipeline.rpc import ThreadCallee
from triton_ssd.pipeline.scheduler import Scheduler
from triton_ssd.pipeline.telemetry.recorder import Recorder
from triton_ssd.speculation.config import Mode, ProposalShape, SpeculationConfig
from triton_ssd.speculation.stop_flag import StopFlag

CAPACITY = Capacity(context=256, sequences=8, kv_tokens=4096)
TIMEOUT = 200
CLASSICAL = {"proposal": ProposalShape.CHAIN, "confidence": 0.0, "long_match": 0}  # proposals that depend on no timing
CONTROLS = [control.name for control in fields(SpeculationConfig)]


def plan(folder, engine="native", dtype="float32", role="target", capacity=CAPACITY):
    placements = Machine(Machine.detect().cores[:2]).place(None, None, has_draft=True)
    checkpoint = Checkpoint(Path(folder).name, Path(folder))
    return plan_engine(checkpoint, EngineName(engine), Dtype(dtype), placements[role == "draft"], capacity)


@cache
def decoder(folder, engine="native", dtype="float32", role="target"):
    """One for each role, because a decoder serves one thread."""
    return load_decoder(plan(folder, engine, dtype, role))


def spell(tokens):
    """Each token is its number and a comma."""
    return "".join(f"{token}, " for token in tokens)


def joined(chunks):
    return replace(
        chunks[-1],
        text="".join(chunk.text for chunk in chunks),
        tokens=tuple(token for chunk in chunks for token in chunk.tokens),
        logprobs=tuple(entry for chunk in chunks for entry in chunk.logprobs),
        prompt_logprobs=chunks[0].prompt_logprobs,
    )


class Pipeline:
    """`target` and `draft` are what the callees run. A test may wrap them, to watch or to disturb the calls."""

    patience = TIMEOUT
    new_loop = staticmethod(asyncio.new_event_loop)

    def __init__(
        self,
        target_decoder,
        draft_decoder=None,
        *,
        decode=spell,
        prefill_chunk=None,
        observer=None,
        grammars=None,
        **config,
    ):
        self.stop_flag, self.observer = StopFlag(), observer or Recorder()
        self.target = TargetWorker(LocalTarget(target_decoder, prefill_chunk, grammars))
        self.draft = draft_decoder and DraftWorker(LocalDraft(draft_decoder, prefill_chunk, grammars), self.stop_flag)
        self.loop = self.new_loop()
        weakref.finalize(self, self.loop.close)
        controls = {"mode": Mode.SSD, "lookahead": 4} | {name: config.pop(name) for name in CONTROLS if name in config}
        defaults = {"speculation": SpeculationConfig(**controls), "max_sequences": 8, "end_tokens": frozenset()}
        defaults["lookup_memory"] = 0  # Tests repeat their prompts, and most are about what the draft gives.
        limits = {"max_context": target_decoder.max_context, "draft_timeout": TIMEOUT, "target_timeout": TIMEOUT}
        self.config = SchedulerConfig(**defaults | limits | config)
        callees = self.callee("target"), draft_decoder and self.callee("draft")
        self.scheduler = Scheduler(self.config, decode, *callees, self.stop_flag, self.observer)

    def callee(self, role):
        pipeline = weakref.proxy(self)  # so that the thread does not keep it, and its models, alive
        callee = ThreadCallee(role, lambda call: getattr(pipeline, role)(call))
        weakref.finalize(self, callee.close)
        return callee

    async def chunks(self, request, **options):
        return [chunk async for chunk in self.scheduler.generate(request, **options)]

    async def answer(self, request, **options):
        return joined(await self.chunks(request, **options))

    def run(self, *coroutines):
        """All at once. An exception takes the place of its result."""

        async def main():
            async with asyncio.timeout(self.patience):
                results = await asyncio.gather(*coroutines, return_exceptions=True)
                await self.scheduler.drain()
                return results

        return self.loop.run_until_complete(main())

    def generate(self, prompt, max_tokens=None, **options):
        return self.run_one(Request(prompt, max_tokens, **options))

    def run_one(self, request):
        (result,) = self.run(self.answer(request))
        if isinstance(result, Exception):
            raise result
        return result
