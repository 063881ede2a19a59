"""The block by which a layer takes in a token's own embedding for that layer."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from triton_ssd.checkpoints.tensors.deferred import block_slices, in_memory
from triton_ssd.engines.native.cpu.formats import FLOATS
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, kernel, spliced
from triton_ssd.engines.native.cpu.loader import Loader, as_stored
from triton_ssd.engines.native.cpu.matrix import NO_MATRIX, Matrix
from triton_ssd.engines.native.cpu.memory import empty, zeros
from triton_ssd.engines.native.cpu.rowwise import activate, copy_padded, rms_norm
from triton_ssd.engines.native.cpu.stream import Stream, feed, feed_rows, new_outputs, project_rows
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.cpu.vectors import WIDTH, load, store
from triton_ssd.engines.native.layers import SILU, Activation
from triton_ssd.engines.native.tensors import LayerEmbeddings, LayerInputTensors

_INT8_PEAK = 127


class LayerInputBuffers(NamedTuple):
    embedded: Floats  # [row, padded hidden]: what the residual stream was before the first layer
    projected: Floats  # [live row, padded size]
    gates: Floats  # [live row, padded size]


class LayerInputBlock(NamedTuple):
    embeddings: Floats  # [row, padded size], of the pass's tokens. It is empty in a layer without this block.
    projection: Matrix
    projection_scale: float
    projection_norm: Floats
    gate: Matrix
    activation: Activation
    down: Matrix
    update_norm: Floats
    buffers: LayerInputBuffers


NO_LAYER_INPUT = LayerInputBlock(
    empty(2), NO_MATRIX, 0.0, empty(1), NO_MATRIX, SILU, NO_MATRIX, empty(1), LayerInputBuffers(*[empty(2)] * 3)
)


class LayerTable:
    """The embeddings of all layers. They can outweigh the rest of a model, so a quantized one has them in 8 bits."""

    def __init__(self, loader: Loader, embeddings: LayerEmbeddings, layers: int, rows: int) -> None:
        stored = embeddings.table
        tokens, size = len(stored), stored.shape[1] // layers
        dtype = FLOATS.get(as_stored(loader.format, {stored.dtype}), torch.int8)
        self._table = torch.from_numpy(zeros((tokens, layers, size * dtype.itemsize), np.uint8)).view(dtype)
        self._scales = torch.full([tokens, layers, 1], embeddings.scale)
        self.of_rows = new_outputs(layers * rows, size).reshape(layers, rows, -1)
        for own in block_slices(stored):
            loader.later(partial(self._fill, stored, own))

    def look_up(self, tokens: Ints) -> None:
        indices = torch.from_numpy(tokens)
        embeddings = self._table[indices] * self._scales[indices]
        self.of_rows[:, : len(tokens), : embeddings.shape[2]] = embeddings.transpose(0, 1).numpy()

    def _fill(self, stored: torch.Tensor, tokens: slice) -> None:
        block = in_memory(stored[tokens]).unflatten(1, self._table.shape[1:])
        if self._table.is_floating_point():
            self._table[tokens] = block
            return
        block = block.float()
        steps = block.abs().amax(2, keepdim=True) / _INT8_PEAK
        self._table[tokens] = (block / steps).nan_to_num_().round_()  # A NaN stays in the scale.
        self._scales[tokens] *= steps


def load_layer_input(
    loader: Loader, tensors: LayerInputTensors, embeddings: Floats, activation: Activation, buffers: LayerInputBuffers
) -> LayerInputBlock:
    """The matrices are small. The gate reads the residual stream with no norm, and so with all its huge values."""
    return LayerInputBlock(
        embeddings=embeddings,
        projection=loader.matrix(tensors.projection, format=loader.at_least_int8),
        projection_scale=tensors.projection_scale,
        projection_norm=loader.floats(tensors.projection_norm),
        gate=loader.matrix(tensors.gate, format=loader.at_least_16_bits),
        activation=activation,
        down=loader.matrix(tensors.down, format=loader.at_least_int8),
        update_norm=loader.floats(tensors.update_norm),
        buffers=buffers,
    )


@spliced
def run_layer_input(
    instructions: InstructionSet, worker: Worker, stream: Stream, block: LayerInputBlock, live: Ints
) -> None:
    buffers, hidden = block.buffers, stream.hidden.shape[1]
    feed_rows(instructions, worker, stream, buffers.embedded, hidden, live, block.projection)
    project_rows(instructions, worker, stream, live, block.projection, buffers.projected)
    feed_rows(instructions, worker, stream, stream.hidden, hidden, live, block.gate)
    project_rows(instructions, worker, stream, live, block.gate, buffers.gates)
    _activate_rows(instructions, worker, stream, block, live)
    project_rows(instructions, worker, stream, live, block.down, stream.update)


@kernel
def _activate_rows(
    instructions: InstructionSet, worker: Worker, stream: Stream, block: LayerInputBlock, live: Ints
) -> None:
    size, values = len(block.projection_norm), stream.scratch[worker.thread][: block.down.inputs]
    epsilon = stream.epsilon / block.projection_scale**2  # That is all that a scale does before a norm.
    while take_task(worker, len(live)):
        row = current_task(worker)
        gates, embedding = block.buffers.gates[row], block.embeddings[live[row]]
        copy_padded(block.buffers.projected[row][:size], values)
        rms_norm(values, block.projection_norm, epsilon)
        for index in range(0, size, WIDTH):
            own = load(values, index) + load(embedding, index)
            store(values, index, activate(block.activation, load(gates, index), own))
        feed(instructions, worker.thread, stream, block.down, values[:size], row)
