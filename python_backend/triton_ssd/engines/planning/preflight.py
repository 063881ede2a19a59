"""Finds what would stop an engine from loading a checkpoint, without reading any weights. It imports torch."""

from collections.abc import Callable, Iterator

from triton_ssd.engines.choices import EngineName
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.trtllm import environment as trtllm
from triton_ssd.engines.vllm import rehearsal as vllm

# A rehearsal yields its steps in order. Each has a short name, and a function that tries it and may return a detail.
Rehearsal = Callable[[EnginePlan], Iterator[tuple[str, Callable[[], object]]]]


def check_loadable(plan: EnginePlan) -> None:
    """If the weights are still to be downloaded, this checks only the config."""
    if plan.engine == EngineName.NATIVE:
        from triton_ssd.engines.native.architecture import Architecture
        from triton_ssd.engines.native.reader import read_tensors
        from triton_ssd.engines.native.rope import rotation_tables

        shape = Architecture.read(plan.checkpoint, plan.max_context)
        rotation_tables(shape)
        if all(file.is_file() for file in plan.checkpoint.weight_files):
            read_tensors(plan.checkpoint, shape)
    elif plan.engine == EngineName.TRANSFORMERS:
        from triton_ssd.engines.transformers.model import check_model

        check_model(plan)


# All that a load does before it reads weights. These start CUDA or processes, so `doctor` runs them apart.
REHEARSALS: dict[EngineName, Rehearsal] = {EngineName.TRTLLM: trtllm.rehearse, EngineName.VLLM: vllm.rehearse}
