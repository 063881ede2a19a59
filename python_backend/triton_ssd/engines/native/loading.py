"""Builds the native decoder for an engine plan."""

import torch

from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.decoder import Decoder
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cpu import instruction_sets
from triton_ssd.engines.native.decoder import NativeDecoder
from triton_ssd.engines.native.floating import FloatModel
from triton_ssd.engines.native.kv import PagedContext
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.engines.native.tensors import read_tensors
from triton_ssd.engines.plan import EnginePlan


def load_native(plan: EnginePlan) -> Decoder[PagedContext]:
    shape = Architecture.read(plan.checkpoint, plan.max_context)
    tensors = read_tensors(plan.checkpoint, shape)
    pool, cores = SlotPool(plan.capacity.kv_tokens), plan.placement.cores
    # The kernels are imported late: Numba is slow to import, and a CPU build of torch comes without a GPU compiler.
    if plan.dtype == Dtype.INT8:
        from triton_ssd.engines.native.int8.instructions import INSTRUCTION_SETS
        from triton_ssd.engines.native.int8.model import Int8Model

        instructions = INSTRUCTION_SETS[instruction_sets()[0]]
        return NativeDecoder(shape, Int8Model(shape, tensors, pool.total, cores, instructions), pool)
    dtype = getattr(torch, plan.dtype)
    if plan.placement.gpu is not None:
        from triton_ssd.engines.native.cuda.decoder import GraphDecoder
        from triton_ssd.engines.native.cuda.queue import Queue

        queue = Queue(torch.device(plan.placement.torch_device))
        return GraphDecoder(shape, tensors, pool, plan.capacity.sequences, dtype, queue)
    return NativeDecoder(shape, FloatModel(shape, tensors, pool.total, cores, dtype), pool)
