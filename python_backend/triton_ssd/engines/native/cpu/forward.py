"""One whole pass of the decoder, from embedded tokens to logits, as compiled code that every thread runs.

A row's logits depend on its own tokens alone, bit for bit: integer products are exact, and every float sum
belongs to one row and has one order. That is why `ar`, `sd` and `ssd` give the same text on a CPU.
"""

from typing import NamedTuple

from triton_ssd.engines.native.cpu.bundles import Attention, attend_rows, compare_rows
from triton_ssd.engines.native.cpu.experts import Router, Routing, find_place, route
from triton_ssd.engines.native.cpu.heads import Heads, join_heads, rms_norm, split_heads
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, entry_point, kernel
from triton_ssd.engines.native.cpu.matrix import Matrix, project, set_row
from triton_ssd.engines.native.cpu.outliers import Outliers, activate, outliers_dominate, run_outliers
from triton_ssd.engines.native.cpu.quantize import Activations
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.cpu.vectors import WIDTH, fma, load, splat, store
from triton_ssd.engines.native.families import Activation

STAGES_PER_LAYER = 12


class Weights(NamedTuple):
    norms: Floats  # [block, hidden]. The blocks are each layer's attention and MLP, and last the head.
    update_norms: Floats  # [block, hidden or nothing]: for the update that the block before it made
    epsilon: float
    qkv: Matrix
    attention_out: Matrix
    router: Router
    gate_up: Matrix  # the gate, then the up projection, each padded
    activation: Activation
    down: Matrix
    head: Matrix
    outliers: Outliers


class Buffers(NamedTuple):
    hidden: Floats  # [row, padded hidden]: the residual stream
    update: Floats  # [row, padded hidden]: what the last block adds to each row that it ran
    normed: Floats  # [row, padded hidden]: the input of the current block, before it is quantized
    projected: Floats  # [row or place, the widest projection]
    results: Floats  # [place, padded hidden]: of the experts
    outlying: Floats  # [place, padded hidden]: the part of the results that comes from outliers
    attention: Attention
    routing: Routing
    activations: Activations
    scratch: Floats  # [thread, the longest row of anything]
    every_row: Ints  # 0, 1, 2, ...
    first_rows: Ints  # [count]: a single group of that many rows
    recorded: Floats  # [layer, row, expert, padded neuron]: the activations, or no layers if nobody wants them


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
    layers, experts, choices = len(heads.windows), len(buffers.routing.groups), buffers.routing.experts.shape[1]
    projected, attention, activations = buffers.projected, buffers.attention, buffers.activations
    scratch, live = buffers.scratch[worker.thread], buffers.every_row[: len(rows.tokens)]
    joined = scratch[: weights.attention_out.inputs]
    compare_rows(worker, rows, attention.common)
    for layer in range(layers):
        _norm_rows(instructions, worker, buffers, live, weights, 2 * layer, weights.qkv)
        project(instructions, worker, weights.qkv, layer, activations, buffers.first_rows[len(live)], projected)
        _split_rows(worker, heads, layer, rows, projected, attention.queries, scratch)
        attend_rows(worker, heads, layer, rows, attention)
        if layer == layers - 1:  # All KV is stored, and what follows only leads to logits.
            live = rows.wanted
        whole, groups = buffers.first_rows[len(live)], buffers.routing.groups[: len(live) * choices]
        _join_rows(instructions, worker, heads, live, attention.queries, joined, weights.attention_out, activations)
        project(instructions, worker, weights.attention_out, layer, activations, whole, buffers.update)

        _route_rows(worker, buffers, live, weights, layer)
        _feed_experts(instructions, worker, buffers, len(live), weights.gate_up)
        project(instructions, worker, weights.gate_up, layer * experts, activations, groups, projected)
        _gate_choices(instructions, worker, buffers, len(live), weights, layer)
        project(instructions, worker, weights.down, layer * experts, activations, groups, buffers.results)
        _mix_rows(worker, buffers, len(live))
    _norm_rows(instructions, worker, buffers, live, weights, 2 * layers, weights.head)
    only_layer = len(weights.head.scales) - 1  # For a literal 0, Numba would compile `project` once more.
    project(instructions, worker, weights.head, only_layer, activations, buffers.first_rows[len(logits)], logits)


@kernel
def _add_and_norm(weights: Weights, block: int, hidden: Floats, update: Floats, normed: Floats) -> None:
    """Add the last block's update to a row's residual stream, and norm that for this block."""
    if weights.update_norms.shape[1]:
        rms_norm(update, weights.update_norms[block], weights.epsilon)
    for index in range(0, len(hidden), WIDTH):
        value = load(hidden, index) + load(update, index)
        store(hidden, index, value)
        store(normed, index, value)
    rms_norm(normed, weights.norms[block], weights.epsilon)


@kernel
def _norm_rows(
    instructions: InstructionSet,
    worker: Worker,
    buffers: Buffers,
    rows: Ints,
    weights: Weights,
    block: int,
    reader: Matrix,
) -> None:
    while take_task(worker, len(rows)):
        task = current_task(worker)
        _add_and_norm(weights, block, buffers.hidden[rows[task]], buffers.update[task], buffers.normed[task])
        set_row(instructions, reader, buffers.normed[task], buffers.activations, task)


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
def _route_rows(worker: Worker, buffers: Buffers, rows: Ints, weights: Weights, layer: int) -> None:
    while take_task(worker, len(rows)):
        task = current_task(worker)
        _add_and_norm(weights, 2 * layer + 1, buffers.hidden[rows[task]], buffers.update[task], buffers.normed[task])
        route(weights.router, layer, buffers.normed[task], buffers.routing, task)


@kernel
def _feed_experts(instructions: InstructionSet, worker: Worker, buffers: Buffers, rows: int, reader: Matrix) -> None:
    choices, scratch = buffers.routing.experts.shape[1], buffers.scratch[worker.thread][: reader.inputs]
    while take_task(worker, rows * choices):
        row, choice = divmod(current_task(worker), choices)
        for index in range(0, len(scratch), WIDTH):
            store(scratch, index, load(buffers.normed[row], index))
        place = find_place(buffers.routing, rows, row, choice, worker.thread)
        set_row(instructions, reader, scratch, buffers.activations, place)


@kernel
def _gate_choices(
    instructions: InstructionSet, worker: Worker, buffers: Buffers, rows: int, weights: Weights, layer: int
) -> None:
    """The experts' activations, but for outliers."""
    routing, gated = buffers.routing, buffers.scratch[worker.thread][: weights.down.inputs]
    while take_task(worker, rows * routing.experts.shape[1]):
        row, choice = divmod(current_task(worker), routing.experts.shape[1])
        expert, place = routing.experts[row, choice], int(routing.places[row, choice])
        gate_up, outlying = buffers.projected[place], buffers.outlying[place]
        for index in range(0, len(gated), WIDTH):
            value = activate(weights.activation, load(gate_up, index)) * load(gate_up, len(gated) + index)
            store(gated, index, value)
            if len(buffers.recorded):
                store(buffers.recorded[layer, row, expert], index, value)
        for index in range(0, len(outlying), WIDTH):
            store(outlying, index, splat(0.0))
        if outliers_dominate(weights.outliers, layer, expert, gated):
            run_outliers(weights.outliers, layer, expert, weights.activation, buffers.normed[row], gated, outlying)
        set_row(instructions, weights.down, gated, buffers.activations, place)


@kernel
def _mix_rows(worker: Worker, buffers: Buffers, rows: int) -> None:
    """A row's update is the sum of its experts' results, each by its share."""
    while take_task(worker, rows):
        row = current_task(worker)
        update, places, shares = buffers.update[row], buffers.routing.places[row], buffers.routing.shares[row]
        for index in range(0, len(update), WIDTH):
            mixed = splat(0.0)
            for choice, place in enumerate(places):
                result = load(buffers.results[place], index) + load(buffers.outlying[place], index)
                mixed = fma(result, splat(shares[choice]), mixed)
            store(update, index, mixed)
