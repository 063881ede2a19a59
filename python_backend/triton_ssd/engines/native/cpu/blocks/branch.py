"""A feed-forward branch: a dense MLP, or a mixture of experts.

A row's choice of an expert gets a *sorted row* of the buffers. Those of one expert are adjacent, so a pass reads each
chosen expert once, and no other. Which sorted row a choice gets depends on the others, but its result does not.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from triton_ssd.engines.native.cpu.features import round_up
from triton_ssd.engines.native.cpu.formats import FLOATS, INPUT_MULTIPLE
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, ceil_div, kernel, spliced
from triton_ssd.engines.native.cpu.loader import Loader
from triton_ssd.engines.native.cpu.matrix import (
    EXPERT,
    FIRST_ROW,
    NO_SMALL_MATRIX,
    ROWS,
    Matrix,
    SmallMatrix,
    project,
    project_small,
)
from triton_ssd.engines.native.cpu.memory import empty, zeros
from triton_ssd.engines.native.cpu.outliers import Outliers, Record, new_outliers, outliers_dominate, run_outliers
from triton_ssd.engines.native.cpu.rowwise import activate, clear, copy_padded, rms_norm
from triton_ssd.engines.native.cpu.stream import Stream, feed, new_outputs, norm_row, norm_rows
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.cpu.tile import TILE_ROWS
from triton_ssd.engines.native.cpu.vectors import WIDTH, fma, load, splat, store
from triton_ssd.engines.native.layers import Activation, Branch
from triton_ssd.engines.native.tensors import BranchTensors


class Router(NamedTuple):
    norm: Floats
    matrix: SmallMatrix
    scales: Floats  # [expert]
    renormalizes: bool


class Routing(NamedTuple):
    """What the router of the current branch has chosen. A row's choices are in the order of their scores."""

    scores: Floats  # [live row, padded expert]
    experts: Ints  # [live row, choice]
    shares: Floats  # [live row, choice]
    sorted_rows: NDArray[np.int64]  # [live row, choice]
    groups: Ints  # for `project`: one for each chosen expert, and then empty ones
    counts: Ints  # [expert]: scratch


def _new_routing(rows: int, experts: int, choices: int) -> Routing:
    """Until a router changes it, each row has the first expert, with a share of 1 and at its own index."""
    return Routing(
        scores=zeros((rows, round_up(experts, WIDTH)), np.float32),
        experts=zeros((rows, choices), np.int32),
        shares=np.ones((rows, choices), np.float32),
        sorted_rows=np.arange(rows * choices, dtype=np.int64).reshape(rows, choices),
        groups=zeros((experts, 3), np.int32),
        counts=zeros((experts,), np.int32),
    )


@kernel
def _choose_experts(router: Router, routing: Routing, row: int) -> None:
    scores = routing.scores[row][: len(router.scales)]
    experts, shares = routing.experts[row], routing.shares[row]
    if len(scores) == 1:
        shares[0] = router.scales[0] / (1 + np.exp(-scores[0]))
        return
    peak = scores[_best(scores)]
    of_all = of_chosen = np.float32(0)
    for expert in range(len(scores)):
        scores[expert] = np.exp(scores[expert] - peak)
        of_all += scores[expert]
    for choice in range(len(experts)):
        experts[choice] = best = _best(scores)
        shares[choice] = scores[best]
        scores[best] = -1
        of_chosen += shares[choice]
    divisor = of_chosen if router.renormalizes else of_all
    for choice in range(len(shares)):
        shares[choice] = shares[choice] / divisor * router.scales[experts[choice]]


@kernel
def _best(scores: Floats) -> int:
    """The index of the best score. A NaN counts as the best, so that a spoiled row still chooses different experts."""
    best = 0
    for index in range(1, len(scores)):
        if not scores[index] <= scores[best]:
            best = index
    return best


@kernel
def _sort_choices(routing: Routing, rows: int) -> None:
    counts, groups, choices = routing.counts, routing.groups, routing.experts.shape[1]
    for expert in range(len(counts)):
        counts[expert] = groups[expert, ROWS] = 0
    for index in range(rows * choices):
        counts[routing.experts[index // choices, index % choices]] += 1
    used = first = 0
    for expert in range(len(counts)):
        count = counts[expert]
        if count:
            groups[used, EXPERT], groups[used, FIRST_ROW], groups[used, ROWS] = expert, first, count
            counts[expert] = first  # From here on it is the expert's next free row.
            used += 1
            first += ceil_div(count, TILE_ROWS) * TILE_ROWS
    for index in range(rows * choices):
        row, choice = divmod(index, choices)
        routing.sorted_rows[row, choice] = counts[routing.experts[row, choice]]
        counts[routing.experts[row, choice]] += 1


class BranchBuffers(NamedTuple):
    routing: Routing
    projected: Floats  # [sorted row, the gate and then the up projection, each padded]
    results: Floats  # [sorted row, padded hidden]
    outlying: Floats  # [live row, choice, padded hidden]: the part of the results that comes from outliers


class BranchBlock(NamedTuple):
    input_norm: Floats
    router: Router  # A branch without one has an empty one, with no scales.
    gate_up: Matrix
    activation: Activation
    down: Matrix
    outliers: Outliers
    output_norm: Floats
    buffers: BranchBuffers
    record: Record = Record(empty(2, np.int32), empty(3))


_NO_ROUTER = Router(empty(1), NO_SMALL_MATRIX, empty(1), False)


def new_branch_buffers(branch: Branch, is_routed: bool, hidden: int, rows: int) -> BranchBuffers:
    """A branch without a router relies on its routing staying as it starts, so it shares with no routed one."""
    sorted_rows = rows * branch.active
    if is_routed:  # Each chosen expert's rows start at a tile.
        sorted_rows += min(branch.experts, sorted_rows) * (TILE_ROWS - 1)
    return BranchBuffers(
        routing=_new_routing(rows, branch.experts, branch.active),
        projected=new_outputs(sorted_rows, 2 * round_up(branch.size, INPUT_MULTIPLE)),
        results=zeros((sorted_rows, round_up(hidden, INPUT_MULTIPLE)), np.float32),
        outlying=zeros((rows, branch.active, round_up(hidden, INPUT_MULTIPLE)), np.float32),
    )


def load_branch(
    loader: Loader, branch: Branch, tensors: BranchTensors, activation: Activation, buffers: BranchBuffers
) -> BranchBlock:
    router = _NO_ROUTER
    if stored := tensors.router:
        scales = loader.floats(torch.ones(branch.experts) if stored.scales is None else stored.scales)
        router = Router(loader.floats(stored.norm), loader.small_matrix(stored.scores), scales, branch.renormalizes)
    return BranchBlock(
        input_norm=loader.floats(tensors.input_norm),
        router=router,
        gate_up=loader.experts([[each.gate, each.up] for each in tensors.experts], multiple=INPUT_MULTIPLE),
        activation=activation,
        down=loader.experts([[each.down] for each in tensors.experts]),
        outliers=new_outliers(0 if loader.format in FLOATS else branch.size, len(tensors.input_norm)),
        output_norm=loader.floats(tensors.output_norm),
        buffers=buffers,
    )


@spliced
def run_branch(instructions: InstructionSet, worker: Worker, stream: Stream, block: BranchBlock, live: Ints) -> None:
    buffers, groups = block.buffers, stream.first_rows[len(live)]
    if len(block.router.scales):
        _route_rows(worker, stream, block, live)
        _feed_experts(instructions, worker, stream, block, len(live))
        groups = buffers.routing.groups[: len(live) * buffers.routing.experts.shape[1]]
    else:
        norm_rows(instructions, worker, stream, live, block.input_norm, block.gate_up)
    project(instructions, worker, block.gate_up, stream.activations, groups, buffers.projected)
    _activate_choices(instructions, worker, stream, block, len(live))
    project(instructions, worker, block.down, stream.activations, groups, buffers.results)
    _mix_rows(worker, stream, block, len(live))


@kernel
def _route_rows(worker: Worker, stream: Stream, block: BranchBlock, live: Ints) -> None:
    """Choose each row's experts, and leave their input in `stream.normed`."""
    router, routing = block.router, block.buffers.routing
    while take_task(worker, len(live)):
        norm_row(stream, live[current_task(worker)], router.norm, current_task(worker))
    project_small(worker, router.matrix, stream.normed, len(live), routing.scores)
    while take_task(worker, len(live)):
        _choose_experts(router, routing, current_task(worker))
        norm_row(stream, live[current_task(worker)], block.input_norm, current_task(worker))
    while take_task(worker, min(len(live), 1)):  # For a literal 1, Numba would compile `take_task` once more.
        _sort_choices(routing, len(live))


@kernel
def _feed_experts(instructions: InstructionSet, worker: Worker, stream: Stream, block: BranchBlock, rows: int) -> None:
    sorted_rows = block.buffers.routing.sorted_rows
    while take_task(worker, rows * sorted_rows.shape[1]):
        row, choice = divmod(current_task(worker), sorted_rows.shape[1])
        feed(instructions, worker.thread, stream, block.gate_up, stream.normed[row], sorted_rows[row, choice])


@kernel
def _activate_choices(
    instructions: InstructionSet, worker: Worker, stream: Stream, block: BranchBlock, rows: int
) -> None:
    """Feed the experts' neurons to the down projection, but for outliers."""
    routing, neurons = block.buffers.routing, stream.scratch[worker.thread][: block.down.inputs]
    while take_task(worker, rows * routing.experts.shape[1]):
        row, choice = divmod(current_task(worker), routing.experts.shape[1])
        expert, sorted_row = routing.experts[row, choice], routing.sorted_rows[row, choice]
        gate_up, outlying = block.buffers.projected[sorted_row], block.buffers.outlying[row, choice]
        for index in range(0, len(neurons), WIDTH):
            store(neurons, index, activate(block.activation, load(gate_up, index), load(gate_up, len(neurons) + index)))
        if len(block.record.experts):
            block.record.experts[row, choice] = expert
            copy_padded(neurons, block.record.neurons[row, choice])
        clear(outlying)
        if outliers_dominate(block.outliers, expert, neurons):
            run_outliers(block.outliers, expert, block.activation, stream.normed[row], neurons, outlying)
        feed(instructions, worker.thread, stream, block.down, neurons, sorted_row)


@kernel
def _mix_rows(worker: Worker, stream: Stream, block: BranchBlock, rows: int) -> None:
    buffers, mixed = block.buffers, stream.scratch[worker.thread][: stream.update.shape[1]]
    while take_task(worker, rows):
        row = current_task(worker)
        update, sorted_rows, shares = stream.update[row], buffers.routing.sorted_rows[row], buffers.routing.shares[row]
        for index in range(0, len(mixed), WIDTH):
            sums = splat(0.0)
            for choice in range(len(sorted_rows)):
                result = load(buffers.results[sorted_rows[choice]], index) + load(buffers.outlying[row, choice], index)
                sums = fma(result, splat(shares[choice]), sums)
            store(mixed, index, sums)
        rms_norm(mixed, block.output_norm, stream.epsilon)
        for index in range(0, len(mixed), WIDTH):
            store(update, index, load(update, index) + load(mixed, index))
