"""Builds the native decoder for an engine plan."""

import torch

from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cpu import instruction_sets
from triton_ssd.engines.native.decoder import Model, NativeDecoder
from triton_ssd.engines.native.floating import FloatModel
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.engines.native.tensors import read_tensors
from triton_ssd.engines.plan import EnginePlan


def load_native(plan: EnginePlan) -> NativeDecoder:
    shape = Architecture.read(plan.checkpoint, plan.max_context)
    tensors = read_tensors(plan.checkpoint, shape)
    pool = SlotPool(plan.capacity.kv_tokens)
    slots = pool.total
    model: Model
    if plan.dtype == "int8":
        # Imported here because Numba is slow to import, and only int8 needs it.
        from triton_ssd.engines.native.int8.instructions import INSTRUCTION_SETS
        from triton_ssd.engines.native.int8.model import Int8Model

        model = Int8Model(shape, tensors, slots, plan.placement.cores, INSTRUCTION_SETS[instruction_sets()[0]])
    else:
        model = FloatModel(shape, tensors, slots, plan.placement, getattr(torch, plan.dtype))
    return NativeDecoder(shape, model, pool)
