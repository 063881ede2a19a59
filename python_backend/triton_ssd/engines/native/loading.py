"""Builds the native decoder for an engine plan."""

from typing import Any

import torch

from triton_ssd.engines.local.decoder import Decoder
from triton_ssd.engines.local.longrope import LongRopeDecoder
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cpu.features import instruction_sets
from triton_ssd.engines.native.decoder import new_pool
from triton_ssd.engines.native.reader import read_tensors
from triton_ssd.engines.native.rope import rotation_tables
from triton_ssd.engines.native.tensors import ModelTensors
from triton_ssd.engines.planning.plan import EnginePlan


def load_native(plan: EnginePlan) -> Decoder[Any]:
    arch = Architecture.read(plan.checkpoint, plan.max_context)
    tensors = read_tensors(plan.checkpoint, arch)
    load = _on_cpu if plan.placement.gpu is None else _on_gpu
    return load(plan, arch, tensors)


# The kernels are imported late: Numba is slow to import, and a CPU build of torch comes without a GPU compiler.
def _on_gpu(plan: EnginePlan, arch: Architecture, tensors: ModelTensors) -> Decoder[Any]:
    from triton_ssd.engines.native.cuda.decoder import GraphDecoder
    from triton_ssd.engines.native.cuda.queue import Queue

    pool = new_pool(arch.footprint, plan.store_sizes)
    queue = Queue(torch.device(plan.placement.torch_device))
    return GraphDecoder(arch, tensors, pool, plan.capacity.sequences, getattr(torch, plan.dtype), queue)


def _on_cpu(plan: EnginePlan, arch: Architecture, tensors: ModelTensors) -> Decoder[Any]:
    from triton_ssd.engines.native.cpu.decoder import CpuDecoder
    from triton_ssd.engines.native.cpu.instructions import INSTRUCTION_SETS
    from triton_ssd.engines.native.cpu.model import CpuModel

    sizes, instructions = plan.store_sizes, INSTRUCTION_SETS[instruction_sets()[0]]
    model = CpuModel(arch, tensors, plan.dtype, sizes, plan.placement.cores, instructions)
    decoder = CpuDecoder(arch, model, new_pool(arch.footprint, sizes))
    if not (switch := plan.switch_length):
        return decoder
    short = Architecture.read(plan.checkpoint, switch)
    twin = model.with_rotations(rotation_tables(short), tensors)
    return LongRopeDecoder(CpuDecoder(short, twin, new_pool(arch.footprint, sizes)), decoder, switch)
