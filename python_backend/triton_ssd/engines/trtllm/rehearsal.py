"""All that a load does before it reads weights."""

from collections.abc import Callable, Iterator
from importlib import import_module

from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.trtllm.environment import import_trtllm, try_workers


def rehearse(plan: EnginePlan) -> Iterator[tuple[str, Callable[[], object]]]:
    yield "imports TensorRT-LLM", lambda: _import(plan)
    yield "starts MPI workers", lambda: try_workers(len(plan.placement.gpus))


def _import(plan: EnginePlan) -> None:
    import_trtllm(plan.placement.gpus)
    import_module("triton_ssd.engines.trtllm.loading")
