"""Makes what `forward` reads of an architecture and its tensors."""

from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from triton_ssd.engines.native import layers
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cpu.blocks.attention import (
    NO_ATTENTION,
    load_attention,
    new_attention_buffers,
    new_kv_cache,
    no_kv_cache,
)
from triton_ssd.engines.native.cpu.blocks.branch import BranchBlock, load_branch, new_branch_buffers
from triton_ssd.engines.native.cpu.blocks.delta import NO_DELTA_BLOCK, load_delta, new_delta_block_buffers
from triton_ssd.engines.native.cpu.blocks.layer_input import (
    NO_LAYER_INPUT,
    LayerInputBlock,
    LayerTable,
    load_layer_input,
    new_layer_input_buffers,
)
from triton_ssd.engines.native.cpu.delta_stores import NO_DELTA, new_delta
from triton_ssd.engines.native.cpu.formats import INPUT_MULTIPLE
from triton_ssd.engines.native.cpu.forward import Cache, Layer, Model
from triton_ssd.engines.native.cpu.loader import Loader
from triton_ssd.engines.native.cpu.memory import round_up, zeros
from triton_ssd.engines.native.cpu.stream import new_stream
from triton_ssd.engines.native.rope import RotationTable
from triton_ssd.engines.native.sizes import StoreSizes
from triton_ssd.engines.native.tensors import (
    AttentionTensors,
    BranchTensors,
    DeltaTensors,
    ModelTensors,
)


class Builder:
    """For passes of up to `rows` rows."""

    def __init__(self, loader: Loader, shape: Architecture, tensors: ModelTensors, rows: int, threads: int) -> None:
        self._loader, self._shape, self._tensors, self._rows, self._threads = loader, shape, tensors, rows, threads
        self._shared = cache(lambda new, *sizes: new(*sizes))  # Blocks of the same sizes have the same buffers.
        self.embedded = zeros((rows, round_up(shape.hidden_size, INPUT_MULTIPLE)), np.float32)
        embeddings = tensors.layer_embeddings
        self.layer_table = LayerTable(loader, embeddings, len(shape.layers), rows) if embeddings else None
        self._input_buffers = new_layer_input_buffers(self.embedded, shape.layer_input_size)

    def model(self, caches: list[Cache]) -> Model:
        shape, rows = self._shape, self._rows
        built = [self._layer(index) for index in range(len(shape.layers))]
        fed_rows = max(len(branch.buffers.results) for layer in built for branch in layer.branches)
        stream = new_stream(shape.hidden_size, shape.norm_epsilon, self._loader.widest, rows, fed_rows, self._threads)
        storing = [index for index, layer in enumerate(shape.layers) if _stores(layer.mixer)]
        return Model(built, caches, storing[-1], stream, zeros((rows,), np.int32))

    def _layer(self, index: int) -> Layer:
        layer, tensors = self._shape.layers[index], self._tensors.layers[index]
        loader, attention, delta = self._loader, NO_ATTENTION, NO_DELTA_BLOCK
        match layer.mixer, tensors.mixer:
            case layers.Attention() as mixer, AttentionTensors() as own:
                sizes = _sizes_alone(mixer), self._shape.max_context, self._rows, self._threads
                buffers = self._shared(new_attention_buffers, *sizes)
                attention = load_attention(loader, mixer, own, self._shape.norm_epsilon, buffers)
            case layers.GatedDelta() as mixer, DeltaTensors() as own:
                delta = load_delta(loader, own, self._shared(new_delta_block_buffers, mixer, self._rows, self._threads))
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
        buffers = self._shared(new_branch_buffers, branch, bool(tensors.router), self._shape.hidden_size, self._rows)
        return load_branch(self._loader, branch, tensors, self._shape.activation, buffers)

    def _layer_input(self, index: int) -> LayerInputBlock:
        tensors, table = self._tensors.layers[index].layer_input, self.layer_table
        if tensors is None or table is None:
            return NO_LAYER_INPUT
        embeddings = table.of_rows[index]
        return load_layer_input(self._loader, tensors, embeddings, self._shape.activation, self._input_buffers)


def new_caches(
    shape: Architecture, tensors: ModelTensors, tables: dict[str, RotationTable], sizes: StoreSizes, kv: DTypeLike
) -> list[Cache]:
    caches: list[Cache] = []
    for layer, layer_tensors in zip(shape.layers, tensors.layers, strict=True):
        match layer.mixer, layer_tensors.mixer:
            case layers.Attention() as mixer, _:
                table = None if mixer.rotation is None else tables[mixer.rotation]
                cache = new_kv_cache(mixer, table, shape.max_context, sizes, kv)
                if mixer.kv_layer is not None:
                    source = caches[mixer.kv_layer].kv
                    cache = cache._replace(keys=source.keys, values=source.values, slides=source.slides)
                caches.append(Cache(cache, NO_DELTA))
            case layers.GatedDelta() as mixer, DeltaTensors() as own:
                caches.append(Cache(no_kv_cache(kv), new_delta(mixer, own, shape.norm_epsilon, sizes)))
    return caches


def _stores(mixer: layers.Mixer) -> bool:
    return bool(mixer.footprint.token or mixer.footprint.recent)


def _sizes_alone(mixer: layers.Attention) -> layers.Attention:
    return layers.Attention(mixer.heads, mixer.kv_heads, mixer.head_size, 1.0, None, gated=mixer.gated)
