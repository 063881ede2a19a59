"""One whole pass of the decoder, from embedded tokens to logits, as compiled code that every thread runs.

A row's logits depend on its own tokens alone, bit for bit: integer products are exact, and every float sum
belongs to one row and has one order. That is why `ar`, `sd` and `ssd` give the same text on a CPU.
"""

from typing import NamedTuple

from triton_ssd.engines.native.cpu.blocks.attention import AttentionBlock, run_attention
from triton_ssd.engines.native.cpu.blocks.branch import BranchBlock, run_branch
from triton_ssd.engines.native.cpu.blocks.delta import DeltaBlock, run_delta
from triton_ssd.engines.native.cpu.blocks.head import HeadBlock, run_head
from triton_ssd.engines.native.cpu.blocks.layer_input import LayerInputBlock, run_layer_input
from triton_ssd.engines.native.cpu.bundles import compare_rows
from triton_ssd.engines.native.cpu.delta import Delta
from triton_ssd.engines.native.cpu.heads import KvCache
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, entry_point
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.cpu.stream import Stream, add_updates
from triton_ssd.engines.native.cpu.tasks import Worker

_STAGES_PER_BLOCK = 12  # at most


class Layer(NamedTuple):
    mixer_norm: Floats
    is_recurrent: bool
    attention: AttentionBlock
    delta: DeltaBlock
    mixer_update_norm: Floats
    branches: list[BranchBlock]
    branches_update_norm: Floats
    layer_input: LayerInputBlock
    scale: float


class Cache(NamedTuple):
    """Of one layer."""

    kv: KvCache
    delta: Delta


class Model(NamedTuple):
    layers: list[Layer]
    caches: list[Cache]
    last_storing: int  # What follows this layer's mixer only leads to logits.
    stream: Stream
    common: Ints  # [live row]: at how many of its first positions it has the same slots as the one before


def count_stages(model: Model) -> int:
    """At most. A layer has a mixer and may have an input of its own, and the head is one more block."""
    return _STAGES_PER_BLOCK * (1 + sum(2 + len(layer.branches) for layer in model.layers))


@entry_point
def forward(
    instructions: InstructionSet, worker: Worker, model: Model, head: HeadBlock, rows: Rows, logits: Floats
) -> None:
    """The first rows of the stream hold the embeddings."""
    stream, live = model.stream, model.stream.every_row[: len(rows.tokens)]
    compare_rows(worker, rows, live, model.common)
    for index in range(len(model.layers)):
        layer, cache = model.layers[index], model.caches[index]
        gains, has_input = layer.mixer_norm, len(layer.layer_input.embeddings) > 0
        if layer.is_recurrent:
            run_delta(instructions, worker, stream, gains, layer.delta, cache.delta, rows, live)
        else:
            run_attention(instructions, worker, stream, gains, layer.attention, cache.kv, rows, live, model.common)
        add_updates(worker, stream, live, layer.mixer_update_norm, 1.0)
        if index == model.last_storing:
            live = rows.wanted
            compare_rows(worker, rows, live, model.common)

        for branch in range(len(layer.branches)):
            run_branch(instructions, worker, stream, layer.branches[branch], live)
        add_updates(worker, stream, live, layer.branches_update_norm, 1.0 if has_input else layer.scale)

        if has_input:
            run_layer_input(instructions, worker, stream, layer.layer_input, live)
            add_updates(worker, stream, live, layer.layer_input.update_norm, layer.scale)
    run_head(instructions, worker, stream, head, live, logits)
