"""Starts vLLM as a target, warms it up, and proves that it verifies."""

from triton_ssd.engines.external.proof import warm_up_and_prove
from triton_ssd.engines.external.target import SteppedTarget
from triton_ssd.engines.interface import TargetEngine
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.vllm.session import VllmSession


def load_target(plan: EnginePlan) -> TargetEngine:
    target = SteppedTarget(VllmSession(plan), plan)
    warm_up_and_prove(target, plan)
    return target
