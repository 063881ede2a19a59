"""Packed matrices in any format, and their product with rows of activations."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from triton_ssd.engines.local.decoder import SPAN
from triton_ssd.engines.native.cpu.features import round_up
from triton_ssd.engines.native.cpu.formats import FLOATS, INPUT_MULTIPLE, WeightFormat, count_words, is_quantized
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, ceil_div, entry_point, kernel, spliced
from triton_ssd.engines.native.cpu.memory import CACHE_LINE, Arena, empty
from triton_ssd.engines.native.cpu.quantize import Activations, quantize_activations
from triton_ssd.engines.native.cpu.rowwise import copy_vectors
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.cpu.tile import FEW_ROWS, TILE_ROWS, block_size, multiply_tile
from triton_ssd.engines.native.cpu.vectors import WIDTH, fma, four_totals, load, splat, store

_NEAR, _FAR = 4096, 8192  # how many bytes to prefetch ahead, for few rows and for more
_TASKS_PER_THREAD = 16
_SMALL_TASKS_PER_THREAD = 2
SMALL_BLOCK = 4  # A `SmallMatrix` computes so many outputs at a time, and is padded to a multiple of them.

# A *group* is the adjacent rows that one expert multiplies. The first starts a tile.
EXPERT, FIRST_ROW, ROWS = range(3)


class Matrix(NamedTuple):
    """A projection, or the same one of several experts.

    Its outputs are padded to whole spans, which are whole blocks too.
    """

    format: int
    inputs: int  # padded
    weights: Ints  # [expert, output / block, word, block]
    offsets: Ints  # [expert, output]: takes the activations' zero out of int8's sums
    scales: Floats  # [expert, output]
    biases: Floats  # [expert, output]
    spans: Ints  # those that a product computes


NO_MATRIX = Matrix(0, 0, empty(4, np.int32), empty(2, np.int32), empty(2), empty(2), empty(1, np.int32))


def new_matrix(
    instructions: InstructionSet,
    format: WeightFormat,
    experts: int,
    outputs: int,
    inputs: int,
    arena: Arena | None = None,
) -> Matrix:
    outputs, block, arena = round_up(outputs, SPAN), block_size(instructions, format), arena or Arena()
    return Matrix(
        format=format.value,
        inputs=round_up(inputs, INPUT_MULTIPLE),
        offsets=arena.zeros((experts, outputs), np.int32),
        scales=arena.zeros((experts, outputs), np.float32),
        biases=arena.zeros((experts, outputs), np.float32),
        weights=arena.zeros((experts, outputs // block, count_words(format, inputs), block), np.int32),
        spans=np.arange(outputs // SPAN, dtype=np.int32),
    )


def units(matrix: Matrix) -> NDArray[Any]:
    """The weights as [expert, output / block, unit, block]. A unit is a word, but float16 widens faster from halves."""
    experts, blocks, _, block = matrix.weights.shape
    unit = np.int16 if matrix.format == WeightFormat.FLOAT16 else np.int32
    return matrix.weights.view(unit).reshape(experts, blocks, -1, block)


@entry_point
def pack(rows: NDArray[Any], packed: NDArray[Any], first: int) -> None:
    """Write [output, unit] into one expert's `units`, from output `first` on."""
    for index in range(len(rows)):
        block, lane = divmod(first + index, packed.shape[2])
        for unit in range(rows.shape[1]):
            packed[block, unit, lane] = rows[index, unit]


def unpack(matrix: Matrix, outputs: Ints) -> Floats:
    """The weights of these outputs of a matrix of floats, as [output, input]."""
    blocks, lanes = np.divmod(outputs, matrix.weights.shape[3])
    stored = torch.from_numpy(units(matrix)[0, blocks, :, lanes])
    return stored.view(FLOATS[WeightFormat(matrix.format)]).float().numpy()


@kernel
def set_row(instructions: InstructionSet, matrix: Matrix, values: Floats, out: Activations, row: int) -> None:
    """Make `values` a row of the activations for this matrix. It may overwrite them."""
    if is_quantized(matrix.format):
        quantize_activations(instructions, matrix.format, values, out, row)
        return
    out.scales[row] = 1
    copy_vectors(values, out.data[row])


@kernel
def project(
    instructions: InstructionSet, worker: Worker, matrix: Matrix, activations: Activations, groups: Ints, out: Floats
) -> None:
    """One stage: out[rows] = activations[rows] @ matrix[expert].T + bias, for each group up to an empty one."""
    spans, quantized, integers = len(matrix.spans), is_quantized(matrix.format), out.view(np.int32)
    # A late thread passes through stages that are over. So only within a task may it look into `groups`.
    tasks = min(spans * len(groups), worker.threads * _TASKS_PER_THREAD)
    while take_task(worker, tasks):
        task, used = current_task(worker), 0
        while used < len(groups) and groups[used, ROWS]:
            used += 1
        for index in range(spans * used * task // tasks, spans * used * (task + 1) // tasks):
            group, first = groups[index // spans], matrix.spans[index % spans] * SPAN
            expert, start, rows = int(group[EXPERT]), group[FIRST_ROW], int(group[ROWS])
            multiply(instructions, matrix, expert, first, first + SPAN, activations.data[start:], rows, out[start:])
            for output in range(first, first + SPAN, WIDTH):
                scales, biases = load(matrix.scales[expert], output), load(matrix.biases[expert], output)
                for row in range(start, start + rows):
                    sums = load(integers[row], output) if quantized else load(out[row], output)
                    store(out[row], output, fma(sums, scales * splat(activations.scales[row]), biases))


@spliced
def multiply(
    instructions: InstructionSet,
    matrix: Matrix,
    expert: int,
    first: int,
    last: int,
    activations: Floats,
    rows: int,
    sums: Floats,
) -> None:
    """The unscaled product, for outputs `first` to `last`. For quantized weights it is exact, as the bits of int32."""
    _, _, words, block = matrix.weights.shape
    block_bytes, tile_rows = matrix.weights.strides[1], TILE_ROWS
    if matrix.format != WeightFormat.INT8.value:
        # The tiles are made equal, since a small one would wait for its own sums.
        most = TILE_ROWS if is_quantized(matrix.format) else instructions.float_rows
        tile_rows = ceil_div(rows, ceil_div(rows, most))
    # Memory must stay busy while later tiles reuse a block, so each tile prefetches its share of the next.
    ahead = _FAR if rows <= tile_rows else block_bytes + _FAR
    if rows <= FEW_ROWS:
        ahead = _NEAR
    for output in range(first, last, block):
        weights = np.int64(matrix.weights[expert, output // block].ctypes.data)
        for row in range(0, rows, tile_rows):
            count = min(tile_rows, rows - row)
            operands = (
                words,
                weights,
                np.int64(activations[row].ctypes.data),
                activations.strides[0],
                np.int64(matrix.offsets[expert].ctypes.data) + 4 * output,
                np.int64(sums[row].ctypes.data) + 4 * output,
                sums.strides[0],
                weights + ahead + block_bytes * row // rows,
                ceil_div(CACHE_LINE * count, rows),
            )
            multiply_tile(instructions, matrix.format, count, operands)


class SmallMatrix(NamedTuple):
    """A projection that stays in float32 whatever the dtype, since a rounding of it would change too much.

    A near tie in a router would swap a whole expert, and an error in a recurrent layer's decay adds up over the tokens.
    """

    weights: Floats  # [padded output, padded hidden]
    biases: Floats  # [padded output]


NO_SMALL_MATRIX = SmallMatrix(empty(2), empty(1))


@kernel
def project_small(worker: Worker, matrix: SmallMatrix, inputs: Floats, rows: int, out: Floats) -> None:
    """One stage: out[:rows] = inputs[:rows] @ weights.T + biases."""
    blocks = len(matrix.biases) // SMALL_BLOCK
    tasks = min(blocks, worker.threads * _SMALL_TASKS_PER_THREAD)
    while take_task(worker, tasks):
        task = current_task(worker)
        for block in range(blocks * task // tasks, blocks * (task + 1) // tasks):
            for row in range(rows):
                _multiply_small(matrix, block * SMALL_BLOCK, inputs[row], out[row])


@kernel
def _multiply_small(matrix: SmallMatrix, output: int, values: Floats, out: Floats) -> None:
    weights, size = matrix.weights[output], len(values)
    first = second = third = fourth = splat(0.0)
    for index in range(0, size, WIDTH):
        value = load(values, index)
        first = fma(value, load(weights, index), first)
        second = fma(value, load(weights, size + index), second)
        third = fma(value, load(weights, 2 * size + index), third)
        fourth = fma(value, load(weights, 3 * size + index), fourth)
    totals = four_totals(first, second, third, fourth)
    for index in range(SMALL_BLOCK):
        out[output + index] = totals[index] + matrix.biases[output + index]
