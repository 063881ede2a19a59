"""Gated DeltaNet as a layer's mixer: the projections around the recurrence."""

from typing import NamedTuple

from triton_ssd.engines.native.cpu.delta import Delta, DeltaBuffers, mix_delta
from triton_ssd.engines.native.cpu.delta_stores import new_delta_buffers
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, spliced
from triton_ssd.engines.native.cpu.loader import Loader
from triton_ssd.engines.native.cpu.matrix import NO_MATRIX, Matrix
from triton_ssd.engines.native.cpu.memory import empty
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.cpu.scores import NO_SCORER, Scorer, score_rows
from triton_ssd.engines.native.cpu.stream import Stream, feed_rows, new_outputs, norm_rows, project_rows
from triton_ssd.engines.native.cpu.tasks import Worker
from triton_ssd.engines.native.layers import GatedDelta
from triton_ssd.engines.native.tensors import DeltaTensors


class DeltaBlockBuffers(NamedTuple):
    projected: Floats  # [row, qkv and then the gate]
    gates: Floats  # [row, beta and then the decay]
    mixed: Floats  # [row, value head * value size]
    recurrence: DeltaBuffers


class DeltaBlock(NamedTuple):
    inputs: Matrix
    gates: Scorer
    out: Matrix
    buffers: DeltaBlockBuffers


NO_DELTA_BLOCK = DeltaBlock(
    NO_MATRIX, NO_SCORER, NO_MATRIX, DeltaBlockBuffers(empty(2), empty(2), empty(2), DeltaBuffers(empty(3), empty(3)))
)


def new_delta_block_buffers(mixer: GatedDelta, rows: int, threads: int) -> DeltaBlockBuffers:
    values = mixer.value_heads * mixer.value_size
    return DeltaBlockBuffers(
        projected=new_outputs(rows, mixer.channels + values),
        gates=new_outputs(rows, 2 * mixer.value_heads),
        mixed=new_outputs(rows, values),
        recurrence=new_delta_buffers(mixer, rows, threads),
    )


def load_delta(loader: Loader, tensors: DeltaTensors, buffers: DeltaBlockBuffers) -> DeltaBlock:
    inputs, gates = loader.matrix(tensors.qkv, tensors.gate), loader.scorer(tensors.beta, tensors.decay)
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
    """It stores its inputs, so every row is live."""
    buffers, values = block.buffers, delta.value_heads * delta.value_size
    norm_rows(instructions, worker, stream, live, gains, block.inputs)
    project_rows(instructions, worker, stream, live, block.inputs, buffers.projected)
    score_rows(worker, block.gates, stream.normed, len(live), buffers.gates)
    mix_delta(worker, delta, buffers.recurrence, rows, buffers.projected, buffers.gates, buffers.mixed)
    feed_rows(instructions, worker, stream, buffers.mixed, values, live, block.out)
    project_rows(instructions, worker, stream, live, block.out, stream.update)
