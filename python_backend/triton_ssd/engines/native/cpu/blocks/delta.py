"""Gated DeltaNet as a layer's mixer: its memory, and the projections around the recurrence."""

from typing import NamedTuple

import numpy as np

from triton_ssd.engines.native.cpu.delta import Delta, DeltaBuffers, mix_delta
from triton_ssd.engines.native.cpu.features import STATE_MULTIPLE, round_up
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, spliced
from triton_ssd.engines.native.cpu.loader import Loader, as_floats
from triton_ssd.engines.native.cpu.matrix import NO_MATRIX, NO_SMALL_MATRIX, Matrix, SmallMatrix, project_small
from triton_ssd.engines.native.cpu.memory import empty, zeros
from triton_ssd.engines.native.cpu.rows import Rows, count_spares
from triton_ssd.engines.native.cpu.stream import Stream, feed_rows, new_outputs, norm_rows, project_rows
from triton_ssd.engines.native.cpu.tasks import Worker
from triton_ssd.engines.native.cpu.vectors import WIDTH
from triton_ssd.engines.native.layers import GatedDelta
from triton_ssd.engines.native.tensors import DeltaTensors
from triton_ssd.engines.planning.capacity import StoreSizes


class DeltaBlock(NamedTuple):
    inputs: Matrix
    gates: SmallMatrix
    out: Matrix
    buffers: DeltaBuffers


NO_DELTA = Delta(0, 0, 0, 0, 0.0, empty(2), empty(1), empty(1), empty(1), empty(2), empty(3))
NO_DELTA_BLOCK = DeltaBlock(NO_MATRIX, NO_SMALL_MATRIX, NO_MATRIX, DeltaBuffers(*map(empty, (2, 2, 2, 3, 3))))


def load_delta(loader: Loader, tensors: DeltaTensors, buffers: DeltaBuffers) -> DeltaBlock:
    inputs, gates = loader.matrix(tensors.qkv, tensors.gate), loader.small_matrix(tensors.beta, tensors.decay)
    return DeltaBlock(inputs, gates, loader.matrix(tensors.out), buffers)


@spliced
def run_delta(
    instructions: InstructionSet,
    worker: Worker,
    stream: Stream,
    gains: Floats,
    block: DeltaBlock,
    delta: Delta,
    rows: Rows,
    live: Ints,
) -> None:
    """This layer stores the inputs of every row, so `live` has them all."""
    buffers, values = block.buffers, delta.value_heads * delta.value_size
    norm_rows(instructions, worker, stream, live, gains, block.inputs)
    project_rows(instructions, worker, stream, live, block.inputs, buffers.projected)
    project_small(worker, block.gates, stream.normed, len(live), buffers.gates)
    mix_delta(worker, delta, buffers, rows, buffers.projected, buffers.gates, buffers.mixed)
    feed_rows(instructions, worker, stream, buffers.mixed, values, live, block.out)
    project_rows(instructions, worker, stream, live, block.out, stream.update)


def new_delta(mixer: GatedDelta, tensors: DeltaTensors, epsilon: float, sizes: StoreSizes) -> Delta:
    conv = _new_table(mixer.conv_size, mixer.channels)
    conv[:] = as_floats(tensors.conv).T[::-1]
    return Delta(
        key_heads=mixer.key_heads,
        value_heads=mixer.value_heads,
        key_size=mixer.key_size,
        value_size=mixer.value_size,
        epsilon=float(epsilon),
        conv=conv,
        decay_rates=as_floats(tensors.decay_rates),
        decay_biases=as_floats(tensors.decay_biases),
        norm=as_floats(tensors.norm),
        inputs=_new_table(sizes.recent, mixer.footprint.recent),
        states=zeros((sizes.states, mixer.value_heads, _state_size(mixer)), np.float32, sparse=True),
    )


def new_delta_buffers(mixer: GatedDelta, rows: int, threads: int) -> DeltaBuffers:
    size = round_up(max(mixer.key_size, mixer.value_size), STATE_MULTIPLE)
    values = mixer.value_heads * mixer.value_size
    return DeltaBuffers(
        projected=new_outputs(rows, mixer.channels + values),
        gates=new_outputs(rows, 2 * mixer.value_heads),
        mixed=new_outputs(rows, values),
        vectors=zeros((threads, 3, size), np.float32, sparse=True),
        spares=zeros((threads, count_spares(rows), _state_size(mixer)), np.float32, sparse=True),
    )


def _new_table(rows: int, columns: int) -> Floats:
    """A whole vector can be loaded from any of its elements on."""
    return zeros((rows * columns + WIDTH,), np.float32, sparse=True)[:-WIDTH].reshape(rows, columns)


def _state_size(mixer: GatedDelta) -> int:
    return mixer.key_size * round_up(mixer.value_size, STATE_MULTIPLE)
