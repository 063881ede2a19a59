"""Builds the native decoder for an engine plan."""

from typing import Any

import torch

from triton_ssd.engines.decoder import Decoder
from triton_ssd.engines.longrope import LongRopeDecoder
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cpu.features import instruction_sets
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.engines.native.tensors import ModelTensors, read_tensors
from triton_ssd.engines.plan import EnginePlan


def load_native(plan: EnginePlan) -> Decoder[Any]:
    shape = Architecture.read(plan.checkpoint, plan.max_context)
    tensors = read_tensors(plan.checkpoint, shape)
    return (_on_cpu if plan.placement.gpu is None else _on_gpu)(plan, shape, tensors)


# The kernels are imported late: Numba is slow to import, and a CPU build of torch comes without a GPU compiler.
def _on_gpu(plan: EnginePlan, shape: Architecture, tensors: ModelTensors) -> Decoder[Any]:
    from triton_ssd.engines.native.cuda.decoder import GraphDecoder
    from triton_ssd.engines.native.cuda.queue import Queue

    pool, queue = SlotPool(plan.capacity.kv_tokens), Queue(torch.device(plan.placement.torch_device))
    return GraphDecoder(shape, tensors, pool, plan.capacity.sequences, getattr(torch, plan.dtype), queue)


def _on_cpu(plan: EnginePlan, shape: Architecture, tensors: ModelTensors) -> Decoder[Any]:
    from triton_ssd.engines.native.cpu.decoder import CpuDecoder
    from triton_ssd.engines.native.cpu.instructions import INSTRUCTION_SETS
    from triton_ssd.engines.native.cpu.model import CpuModel

    slots, instructions = plan.capacity.kv_tokens, INSTRUCTION_SETS[instruction_sets()[0]]
    model = CpuModel(shape, tensors, plan.dtype, slots, plan.placement.cores, instructions)
    decoder = CpuDecoder(shape, model, SlotPool(slots))
    if not (switch := plan.switch_length):
        return decoder
    short = Architecture.read(plan.checkpoint, switch)
    return LongRopeDecoder(CpuDecoder(short, model.turned_as(short), SlotPool(slots)), decoder, switch)
