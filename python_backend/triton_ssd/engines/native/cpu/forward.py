"""One whole pass of the decoder, from embedded tokens to logits, as compiled code that every thread runs.

A row's logits depend on its own tokens alone, bit for bit: integer products are exact, and every float sum
belongs to one row and has one order. That is why `ar`, `sd` and `ssd` give the same text on a CPU.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from triton_ssd.engines.native import layers
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cpu.attention import KvCache, compare_rows
from triton_ssd.engines.native.cpu.blocks.attention import (
    NO_ATTENTION,
    AttentionBlock,
    load_attention,
    new_attention_buffers,
    new_kv_cache,
    run_attention,
)
from triton_ssd.engines.native.cpu.blocks.branch import BranchBlock, load_branch, new_branch_buffers, run_branch
from triton_ssd.engines.native.cpu.blocks.delta import (
    NO_DELTA,
    NO_DELTA_BLOCK,
    DeltaBlock,
    load_delta,
    new_delta,
    new_delta_buffers,
    run_delta,
)
from triton_ssd.engines.native.cpu.blocks.head import HeadBlock, run_head
from triton_ssd.engines.native.cpu.blocks.layer_input import (
    NO_LAYER_INPUT,
    LayerInputBlock,
    LayerInputBuffers,
    LayerTable,
    load_layer_input,
    run_layer_input,
)
from triton_ssd.engines.native.cpu.delta import Delta
from triton_ssd.engines.native.cpu.features import round_up
from triton_ssd.engines.native.cpu.formats import INPUT_MULTIPLE
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, entry_point
from triton_ssd.engines.native.cpu.loader import Loader
from triton_ssd.engines.native.cpu.memory import empty, zeros
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.cpu.stream import Stream, add_updates, new_outputs, new_stream
from triton_ssd.engines.native.cpu.tasks import Worker
from triton_ssd.engines.native.rope import RotationTable
from triton_ssd.engines.native.tensors import AttentionTensors, BranchTensors, DeltaTensors, ModelTensors
from triton_ssd.engines.planning.capacity import StoreSizes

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
    """What one layer stores. The part that its mixer does not use is empty."""

    kv: KvCache
    delta: Delta


class Model(NamedTuple):
    layers: list[Layer]
    caches: list[Cache]
    last_storing: int  # What follows this layer's mixer only leads to logits.
    stream: Stream
    common: Ints  # [live row]: at how many of its first positions it has the same slots as the one before


def count_stages(model: Model) -> int:
    """An upper bound. A layer has a mixer and may have an input of its own, and the head is one more block."""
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


class Builder:
    def __init__(self, loader: Loader, arch: Architecture, tensors: ModelTensors, rows: int, threads: int) -> None:
        self._loader, self._arch, self._tensors, self._rows, self._threads = loader, arch, tensors, rows, threads
        self._shared = cache(lambda new, *sizes: new(*sizes))  # Blocks of the same sizes have the same buffers.
        self.embedded = zeros((rows, round_up(arch.hidden_size, INPUT_MULTIPLE)), np.float32)
        embeddings = tensors.layer_embeddings
        self.layer_table = LayerTable(loader, embeddings, len(arch.layers), rows) if embeddings else None
        size = arch.layer_input_size
        self._input_buffers = LayerInputBuffers(self.embedded, new_outputs(rows, size), new_outputs(rows, size))

    def model(self, caches: list[Cache]) -> Model:
        arch, rows = self._arch, self._rows
        built = [self._layer(index) for index in range(len(arch.layers))]
        fed_rows = max(len(branch.buffers.results) for layer in built for branch in layer.branches)
        stream = new_stream(arch.hidden_size, arch.norm_epsilon, self._loader.widest, rows, fed_rows, self._threads)
        storing = [index for index, layer in enumerate(arch.layers) if _stores(layer.mixer)]
        return Model(built, caches, storing[-1], stream, zeros((rows,), np.int32))

    def _layer(self, index: int) -> Layer:
        layer, tensors = self._arch.layers[index], self._tensors.layers[index]
        loader = self._loader
        attention, delta = NO_ATTENTION, NO_DELTA_BLOCK
        match layer.mixer, tensors.mixer:
            case layers.Attention() as mixer, AttentionTensors() as own:
                sizes = _sizes_alone(mixer), self._arch.max_context, self._rows, self._threads
                buffers = self._shared(new_attention_buffers, *sizes)
                attention = load_attention(loader, mixer, own, self._arch.norm_epsilon, buffers)
            case layers.GatedDelta() as mixer, DeltaTensors() as own:
                delta = load_delta(loader, own, self._shared(new_delta_buffers, mixer, self._rows, self._threads))
        return Layer(
            mixer_norm=loader.floats(tensors.mixer_norm),
            is_recurrent=delta is not NO_DELTA_BLOCK,
            attention=attention,
            delta=delta,
            mixer_update_norm=loader.floats(tensors.mixer_update_norm),
            branches=[self._branch(*each) for each in zip(layer.branches, tensors.branches, strict=True)],
            branches_update_norm=loader.floats(tensors.branches_update_norm),
            layer_input=self._layer_input(index),
            scale=tensors.scale,
        )

    def _branch(self, branch: layers.Branch, tensors: BranchTensors) -> BranchBlock:
        buffers = self._shared(new_branch_buffers, branch, bool(tensors.router), self._arch.hidden_size, self._rows)
        return load_branch(self._loader, branch, tensors, self._arch.activation, buffers)

    def _layer_input(self, index: int) -> LayerInputBlock:
        tensors, table = self._tensors.layers[index].layer_input, self.layer_table
        if tensors is None or table is None:
            return NO_LAYER_INPUT
        embeddings = table.of_rows[index]
        return load_layer_input(self._loader, tensors, embeddings, self._arch.activation, self._input_buffers)


def new_caches(
    arch: Architecture, tensors: ModelTensors, tables: dict[str, RotationTable], sizes: StoreSizes, kv: DTypeLike
) -> list[Cache]:
    caches: list[Cache] = []
    no_kv = KvCache(empty(3, kv), empty(3, kv), False, 0, empty(3), empty(1))
    for layer, layer_tensors in zip(arch.layers, tensors.layers, strict=True):
        match layer.mixer, layer_tensors.mixer:
            case layers.Attention() as mixer, _:
                table = None if mixer.rotation is None else tables[mixer.rotation]
                cache = new_kv_cache(mixer, table, arch.max_context, sizes, kv)
                if mixer.kv_layer is not None:
                    source = caches[mixer.kv_layer].kv
                    cache = cache._replace(keys=source.keys, values=source.values, slides=source.slides)
                caches.append(Cache(cache, NO_DELTA))
            case layers.GatedDelta() as mixer, DeltaTensors() as own:
                caches.append(Cache(no_kv, new_delta(mixer, own, arch.norm_epsilon, sizes)))
    return caches


def _stores(mixer: layers.Mixer) -> bool:
    return bool(mixer.footprint.token or mixer.footprint.recent)


def _sizes_alone(mixer: layers.Attention) -> layers.Attention:
    return layers.Attention(mixer.heads, mixer.kv_heads, mixer.head_size, 1.0, None, gated=mixer.gated)
