"""One whole pass of the decoder, from embeddings to logits, as compiled code that every thread runs.

A row's logits depend on its own tokens alone, bit for bit: integer products are exact, and every float sum
belongs to one row and has one order. That is why `ar`, `sd` and `ssd` give the same text in int8.
"""

from typing import NamedTuple

from triton_ssd.engines.native.int8.attention import attend
from triton_ssd.engines.native.int8.heads import Heads, join_heads, rms_norm, split_heads
from triton_ssd.engines.native.int8.instructions import InstructionSet
from triton_ssd.engines.native.int8.jit import Floats, Ints, entry_point, kernel
from triton_ssd.engines.native.int8.matrix import Matrix, input_size, project
from triton_ssd.engines.native.int8.quantize import Activations, quantize_activations
from triton_ssd.engines.native.int8.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.int8.vectors import WIDTH, exp, load, splat, store
from triton_ssd.engines.native.rows import Rows

STAGES_PER_LAYER = 10


class Weights(NamedTuple):
    norms: Floats  # [2 * layer + 1, hidden]: before attention, before the MLP, and last the final one
    qkv: Matrix
    attention_out: Matrix
    gate_up: Matrix  # the gate, then the up projection, each padded
    down: Matrix
    head: Matrix


class Buffers(NamedTuple):
    hidden: Floats  # [row, padded hidden]: the residual stream
    update: Floats  # [row, padded hidden]: what the last block adds to it
    projected: Floats  # [row, the widest projection]
    heads: Floats  # [row, query head, padded size]: queries, and then their results
    activations: Activations
    scratch: Floats  # [thread, the longest row of anything]
    every_row: Ints  # 0, 1, 2, ...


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
    """`buffers.hidden` holds the embeddings, and `buffers.update` zeros. Each call in the loop is a stage."""
    count, layers = len(rows.tokens), len(heads.windows)
    _, update, projected, results, activations, _, every_row = buffers
    scratch, every_row = buffers.scratch[worker.thread], every_row[:count]
    for layer in range(layers):
        _norm_rows(instructions, worker, buffers, every_row, weights.norms[2 * layer], heads.epsilon)
        project(instructions, worker, weights.qkv, layer, activations, count, projected)
        _split_rows(worker, heads, layer, rows, projected, results, scratch)
        _attend_rows(worker, heads, layer, rows, results, scratch)
        _join_rows(
            instructions, worker, results[:count], heads.size, scratch[: input_size(weights.attention_out)], activations
        )
        project(instructions, worker, weights.attention_out, layer, activations, count, update)

        _norm_rows(instructions, worker, buffers, every_row, weights.norms[2 * layer + 1], heads.epsilon)
        project(instructions, worker, weights.gate_up, layer, activations, count, projected)
        _gate_rows(instructions, worker, projected[:count], scratch[: input_size(weights.down)], activations)
        project(instructions, worker, weights.down, layer, activations, count, update)
    _norm_rows(instructions, worker, buffers, rows.wanted, weights.norms[2 * layers], heads.epsilon)
    only_layer = len(weights.head.scales) - 1  # For a literal 0, Numba would compile `project` once more.
    project(instructions, worker, weights.head, only_layer, activations, len(logits), logits)


@kernel
def _norm_rows(
    instructions: InstructionSet, worker: Worker, buffers: Buffers, rows: Ints, gains: Floats, epsilon: float
) -> None:
    """Add the last block's update to the residual stream, and quantize its RMS norm."""
    normed = buffers.scratch[worker.thread][: buffers.hidden.shape[1]]
    while take_task(worker, len(rows)):
        task = current_task(worker)
        hidden, update = buffers.hidden[rows[task]], buffers.update[rows[task]]
        for index in range(0, len(hidden), WIDTH):
            value = load(hidden, index) + load(update, index)
            store(hidden, index, value)
            store(normed, index, value)
        rms_norm(normed, gains, epsilon)
        quantize_activations(instructions, normed, buffers.activations, task)


@kernel
def _split_rows(
    worker: Worker, heads: Heads, layer: int, rows: Rows, qkv: Floats, queries: Floats, scratch: Floats
) -> None:
    while take_task(worker, len(rows.tokens)):
        row = current_task(worker)
        position = rows.positions[row]
        split_heads(heads, layer, position, rows.slots[rows.paths[row], position], qkv[row], queries[row], scratch)


@kernel
def _attend_rows(worker: Worker, heads: Heads, layer: int, rows: Rows, queries: Floats, scratch: Floats) -> None:
    """A task is one head of every row, so that the head's KV is read from memory once."""
    while take_task(worker, heads.queries):
        head = current_task(worker)
        group = head // (heads.queries // heads.groups)
        for row in range(len(rows.tokens)):
            end = rows.positions[row] + 1
            slots = rows.slots[rows.paths[row]][max(0, end - heads.windows[layer]) : end]
            attend(queries[row, head], heads.kv[layer, 0, group], heads.kv[layer, 1, group], slots, scratch)


@kernel
def _join_rows(
    instructions: InstructionSet, worker: Worker, results: Floats, size: int, joined: Floats, out: Activations
) -> None:
    while take_task(worker, len(results)):
        row = current_task(worker)
        join_heads(results[row], size, joined)
        quantize_activations(instructions, joined, out, row)


@kernel
def _gate_rows(instructions: InstructionSet, worker: Worker, gate_up: Floats, gated: Floats, out: Activations) -> None:
    """Quantize silu(gate) * up."""
    while take_task(worker, len(gate_up)):
        row = current_task(worker)
        for index in range(0, len(gated), WIDTH):
            gate, up = load(gate_up[row], index), load(gate_up[row], len(gated) + index)
            store(gated, index, gate * up / (splat(1.0) + exp(splat(0.0) - gate)))
        quantize_activations(instructions, gated, out, row)
