"""Chooses how to drive TensorRT-LLM, starts it and warms it up. Import this only after `import_trtllm`."""

import logging
from importlib import import_module
from types import ModuleType

from triton_ssd.engines.external.proof import WARM_UPS, trial_sequence, warm_up_and_prove
from triton_ssd.engines.external.target import SteppedTarget
from triton_ssd.engines.interface import DraftEngine, TargetEngine
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.trtllm.draft import RequestDraft
from triton_ssd.engines.trtllm.fan import FanTarget
from triton_ssd.engines.trtllm.session import TrtllmSession
from triton_ssd.engines.trtllm.support import PUBLIC_API_ONLY, VERSION
from triton_ssd.speculation.growth import expand_once

logger = logging.getLogger(__name__)


def load_target(plan: EnginePlan) -> TargetEngine:
    sequences, lookahead = plan.capacity.sequences, plan.capacity.lookahead
    target: TargetEngine
    if hooks := _hooks(plan, "the target verifies by the fan method, which is much slower"):
        # A closed sequence keeps its place for a step or two. It is aborted, which can leave stale blocks in the prefix
        # cache (TensorRT-LLM's pull request 15018), so that cache is off unless the engine options turn it on.
        config = hooks.speculative_config(lookahead)
        session = TrtllmSession(plan, 2 * sequences, hooks.take_over, lookahead, reuse=False, speculative_config=config)
        target = SteppedTarget(session, plan)
    else:
        target = FanTarget(TrtllmSession(plan, sequences * (lookahead + 1), take_over=None), plan)
    warm_up_and_prove(target, plan)
    return target


def load_draft(plan: EnginePlan) -> DraftEngine:
    hooks = _hooks(plan, "the draft samples its nodes one by one, which is slower")
    requests = plan.capacity.sequences + plan.capacity.branches
    draft = RequestDraft(TrtllmSession(plan, requests, hooks.take_over if hooks else None), plan)
    for sampling in WARM_UPS:
        with trial_sequence(draft, sampling, max_length=2):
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
