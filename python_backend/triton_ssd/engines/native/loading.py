"""Builds the native decoder for an engine plan."""

import torch

from triton_ssd.engines.decoder import Decoder
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cpu.features import instruction_sets
from triton_ssd.engines.native.kv import PagedContext
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.engines.native.tensors import read_tensors
from triton_ssd.engines.plan import EnginePlan


def load_native(plan: EnginePlan) -> Decoder[PagedContext]:
    shape = Architecture.read(plan.checkpoint, plan.max_context)
    tensors = read_tensors(plan.checkpoint, shape)
    pool, cores = SlotPool(plan.capacity.kv_tokens), plan.placement.cores
    # The kernels are imported late: Numba is slow to import, and a CPU build of torch comes without a GPU compiler.
    if plan.placement.gpu is not None:
        from triton_ssd.engines.native.cuda.decoder import GraphDecoder
        from triton_ssd.engines.native.cuda.queue import Queue

        queue = Queue(torch.device(plan.placement.torch_device))
        return GraphDecoder(shape, tensors, pool, plan.capacity.sequences, getattr(torch, plan.dtype), queue)
    from triton_ssd.engines.native.cpu.decoder import CpuDecoder
    from triton_ssd.engines.native.cpu.instructions import INSTRUCTION_SETS
    from triton_ssd.engines.native.cpu.model import CpuModel

    instructions = INSTRUCTION_SETS[instruction_sets()[0]]
    return CpuDecoder(shape, CpuModel(shape, tensors, plan.dtype, pool.total, cores, instructions), pool)
