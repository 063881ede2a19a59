"""One whole pass of the decoder, from embedded tokens to logits, as compiled code that every thread runs.

A row's logits depend on its own tokens alone, bit for bit: integer products are exact, and every float sum
belongs to one row and has one order. That is why `ar`, `sd` and `ssd` give the same text on a CPU.
"""

from typing import NamedTuple

from triton_ssd.engines.native.cpu.bundles import Attention, attend_rows, compare_rows
from triton_ssd.engines.native.cpu.heads import Heads, join_heads, rms_norm, split_heads
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, entry_point, kernel
from triton_ssd.engines.native.cpu.matrix import Matrix, project, set_row
from triton_ssd.engines.native.cpu.outliers import Outliers, outliers_dominate, run_outliers, swiglu
from triton_ssd.engines.native.cpu.quantize import Activations
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.cpu.vectors import WIDTH, load, store

STAGES_PER_LAYER = 10


class Weights(NamedTuple):
    norms: Floats  # [2 * layer + 1, hidden]: before attention, before the MLP, and last the final one
    qkv: Matrix
    attention_out: Matrix
    gate_up: Matrix  # the gate, then the up projection, each padded
    down: Matrix
    head: Matrix
    outliers: Outliers


class Buffers(NamedTuple):
    hidden: Floats  # [row, padded hidden]: the residual stream
    update: Floats  # [row, padded hidden]: what the last block adds to each row that it ran
    normed: Floats  # [row, padded hidden]: the input of the current block, before it is quantized
    projected: Floats  # [row, the widest projection]
    attention: Attention
    activations: Activations
    scratch: Floats  # [thread, the longest row of anything]
    every_row: Ints  # 0, 1, 2, ...
    recorded: Floats  # [layer, row, padded neuron]: the MLPs' activations, or no layers if nobody wants them


@entry_point
def forward(
    instructions: InstructionSet,
    worker: Worker,
    weights: Weights,
    heads: Heads,
    buffers: Buffers,
    rows: Rows,
    logits: Floats,
) -> None:
    """The first rows of `buffers.hidden` hold the embeddings, and those of `update` zeros. Each call is a stage."""
    count, layers = len(rows.tokens), len(heads.windows)
    _, update, _, projected, attention, activations, _, every_row, _ = buffers
    scratch, live = buffers.scratch[worker.thread], every_row[:count]
    joined = scratch[: weights.attention_out.inputs]
    compare_rows(worker, rows, attention.common)
    for layer in range(layers):
        _norm_rows(instructions, worker, buffers, live, weights.norms[2 * layer], heads.epsilon, weights.qkv)
        project(instructions, worker, weights.qkv, layer, activations, count, projected)
        _split_rows(worker, heads, layer, rows, projected, attention.queries, scratch)
        attend_rows(worker, heads, layer, rows, attention)
        if layer == layers - 1:  # All KV is stored, and what follows only leads to logits.
            live, count = rows.wanted, len(rows.wanted)
        _join_rows(instructions, worker, heads, live, attention.queries, joined, weights.attention_out, activations)
        project(instructions, worker, weights.attention_out, layer, activations, count, update)

        _norm_rows(instructions, worker, buffers, live, weights.norms[2 * layer + 1], heads.epsilon, weights.gate_up)
        project(instructions, worker, weights.gate_up, layer, activations, count, projected)
        _gate_rows(instructions, worker, buffers, live, weights, layer)
        project(instructions, worker, weights.down, layer, activations, count, update)
    _norm_rows(instructions, worker, buffers, live, weights.norms[2 * layers], heads.epsilon, weights.head)
    only_layer = len(weights.head.scales) - 1  # For a literal 0, Numba would compile `project` once more.
    project(instructions, worker, weights.head, only_layer, activations, len(logits), logits)


@kernel
def _norm_rows(
    instructions: InstructionSet,
    worker: Worker,
    buffers: Buffers,
    rows: Ints,
    gains: Floats,
    epsilon: float,
    reader: Matrix,
) -> None:
    """Add the last block's update to the residual stream, and make its RMS norm the reader's activations."""
    scratch = buffers.scratch[worker.thread][: buffers.hidden.shape[1]]
    while take_task(worker, len(rows)):
        task = current_task(worker)
        hidden, update, normed = buffers.hidden[rows[task]], buffers.update[task], buffers.normed[task]
        for index in range(0, len(hidden), WIDTH):
            value = load(hidden, index) + load(update, index)
            store(hidden, index, value)
            store(normed, index, value)
        rms_norm(normed, gains, epsilon)
        for index in range(0, len(normed), WIDTH):
            store(scratch, index, load(normed, index))
        set_row(instructions, reader, scratch, buffers.activations, task)


@kernel
def _split_rows(
    worker: Worker, heads: Heads, layer: int, rows: Rows, qkv: Floats, queries: Floats, scratch: Floats
) -> None:
    while take_task(worker, len(rows.tokens)):
        row = current_task(worker)
        position = rows.positions[row]
        split_heads(heads, layer, row, position, rows.slots[rows.paths[row], position], qkv[row], queries, scratch)


@kernel
def _join_rows(
    instructions: InstructionSet,
    worker: Worker,
    heads: Heads,
    rows: Ints,
    results: Floats,
    joined: Floats,
    reader: Matrix,
    out: Activations,
) -> None:
    while take_task(worker, len(rows)):
        task = current_task(worker)
        join_heads(heads, results, rows[task], joined)
        set_row(instructions, reader, joined, out, task)


@kernel
def _gate_rows(
    instructions: InstructionSet, worker: Worker, buffers: Buffers, rows: Ints, weights: Weights, layer: int
) -> None:
    """The MLP's activations, but for outliers."""
    gated = buffers.scratch[worker.thread][: weights.down.inputs]
    while take_task(worker, len(rows)):
        task = current_task(worker)
        gate_up = buffers.projected[task]
        for index in range(0, len(gated), WIDTH):
            value = swiglu(load(gate_up, index), load(gate_up, len(gated) + index))
            store(gated, index, value)
            if len(buffers.recorded):
                store(buffers.recorded[layer, task], index, value)
        if outliers_dominate(weights.outliers, layer, gated):
            run_outliers(weights.outliers, layer, buffers.normed[task], gated, buffers.hidden[rows[task]])
        set_row(instructions, weights.down, gated, buffers.activations, task)
