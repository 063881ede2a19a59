"""Chooses how to drive TensorRT-LLM, starts it and warms it up. Import this only after `import_trtllm`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from triton_ssd.engines.interface import DraftEngine, Engine, Prefilling, TargetEngine
from triton_ssd.engines.plan import EnginePlan
from triton_ssd.engines.trtllm.draft import RequestDraft
from triton_ssd.engines.trtllm.fan import FanTarget
from triton_ssd.engines.trtllm.session import Session
from triton_ssd.engines.trtllm.support import PUBLIC_API_ONLY, VERSION
from triton_ssd.engines.trtllm.target import DrafterTarget
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.growth import expand_once

logger = logging.getLogger(__name__)

_WARM_UPS = (Sampling(), Sampling(1.0, top_k=2, top_p=0.5))  # Between them they compile all of the sampler's kernels.


def load_target(plan: EnginePlan) -> TargetEngine:
    sequences, lookahead = plan.capacity.sequences, plan.capacity.lookahead
    target: TargetEngine
    if hooks := _hooks(plan, "the target verifies by the fan method, which is much slower"):
        # A closed sequence keeps its place for a step or two. It is aborted, which can leave stale KV to be reused.
        config = hooks.speculative_config(lookahead)
        session = Session(plan, 2 * sequences, hooks.take_over, lookahead, reuse=False, speculative_config=config)
        target = DrafterTarget(session, plan)
    else:
        target = FanTarget(Session(plan, sequences * (lookahead + 1), take_over=None), plan)
    for sampling in _WARM_UPS:
        with _warming_up(target, sampling):
            while (result := target.verify({"": ()})[""]) == Prefilling():
                pass
            if isinstance(result, Exception):
                raise result
    return target


def load_draft(plan: EnginePlan) -> DraftEngine:
    hooks = _hooks(plan, "the draft samples its nodes one by one, which is slower")
    requests = plan.capacity.sequences + plan.capacity.branches
    draft = RequestDraft(Session(plan, requests, hooks.take_over if hooks else None), plan)
    for sampling in _WARM_UPS:
        with _warming_up(draft, sampling):
            draft.grow(expand_once({"": [()]}), stopped=lambda: False)
    return draft


def _hooks(plan: EnginePlan, otherwise: str) -> ModuleType | None:
    if plan.options.get(PUBLIC_API_ONLY):
        return None
    try:
        return import_module("triton_ssd.engines.trtllm.hooks")
    except (ImportError, AttributeError) as error:
        logger.warning("%s, because TensorRT-LLM lacks the hooks of %s: %s", otherwise, VERSION, error)
        return None


@contextmanager
def _warming_up(engine: Engine, sampling: Sampling) -> Iterator[None]:
    try:
        engine.open("", (0,), sampling, max_length=2)
        yield
        engine.close("")
    except BaseException:
        engine.shutdown()  # or its workers would keep the GPUs
        raise
