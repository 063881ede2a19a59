"""Packed int8 matrices and their product with quantized rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.native.int8.instructions import InstructionSet
from triton_ssd.engines.native.int8.jit import Floats, Ints, entry_point, inlined, kernel
from triton_ssd.engines.native.int8.memory import round_up, zeros
from triton_ssd.engines.native.int8.quantize import INPUT_MULTIPLE, Activations
from triton_ssd.engines.native.int8.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.int8.tile import CACHE_LINE, FEW_ROWS, GROUP, TILE_ROWS, multiply_tile
from triton_ssd.engines.native.int8.vectors import WIDTH, fma, load, splat, store

SPAN = 32  # Outputs are padded to this: whole blocks, and whole vectors.

_NEAR, _FAR = 4096, 8192  # how many bytes to prefetch ahead, for few rows and for more
_TASKS_PER_THREAD = 16


class Matrix(NamedTuple):
    """The same projection of every layer."""

    weights: NDArray[np.int8]  # [layer, output / block, input / 4, block, 4]
    offsets: Ints  # [layer, output]: takes the activations' zero out of the sums
    scales: Floats  # [layer, output]
    biases: Floats  # [layer, output]


def new_matrix(instructions: InstructionSet, layers: int, outputs: int, inputs: int) -> Matrix:
    outputs, inputs, block = round_up(outputs, SPAN), round_up(inputs, INPUT_MULTIPLE), instructions.block
    return Matrix(
        zeros((layers, outputs // block, inputs // 4, block, 4), np.int8),
        zeros((layers, outputs), np.int32),
        zeros((layers, outputs), np.float32),
        zeros((layers, outputs), np.float32),
    )


@entry_point
def pack(instructions: InstructionSet, weights: NDArray[np.int8], matrix: Matrix, layer: int, first: int) -> None:
    """Write [output, input] weights, from output `first` on."""
    for index in range(len(weights)):
        block, lane = divmod(first + index, instructions.block)
        row, row_sum = weights[index], 0
        quads, packed = row.view(np.int32), matrix.weights[layer, block].view(np.int32)
        for quad in range(len(quads)):
            packed[quad, lane, 0] = quads[quad]
        for column in range(len(row)):
            row_sum += row[column]
        matrix.offsets[layer, first + index] = -instructions.zero * row_sum


@inlined
def input_size(matrix: Matrix) -> int:
    return int(matrix.weights.shape[2] * 4)


@kernel
def project(
    instructions: InstructionSet,
    worker: Worker,
    matrix: Matrix,
    layer: int,
    activations: Activations,
    rows: int,
    out: Floats,
) -> None:
    """One stage: out[:rows] = activations @ matrix[layer].T + bias."""
    spans = matrix.scales.shape[1] // SPAN
    tasks = min(spans, worker.threads * _TASKS_PER_THREAD) if rows else 0
    sums = out.view(np.int32)
    while take_task(worker, tasks):
        task = current_task(worker)
        for first in range(spans * task // tasks * SPAN, spans * (task + 1) // tasks * SPAN, SPAN):
            multiply(instructions, matrix, layer, first, first + SPAN, activations, rows, sums)
            for output in range(first, first + SPAN, WIDTH):
                scales, biases = load(matrix.scales[layer], output), load(matrix.biases[layer], output)
                for row in range(rows):
                    scale = scales * splat(activations.scales[row])
                    store(out[row], output, fma(load(sums[row], output), scale, biases))


@inlined
def multiply(
    instructions: InstructionSet,
    matrix: Matrix,
    layer: int,
    first: int,
    last: int,
    activations: Activations,
    rows: int,
    sums: Ints,
) -> None:
    """The exact integer product, for outputs `first` to `last`."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    block_bytes = matrix.weights.strides[1]
    # Memory must stay busy while later tiles reuse a block, so each tile prefetches its share of the next.
    ahead = _NEAR if rows <= FEW_ROWS else _FAR if tiles == 1 else block_bytes + _FAR
    for output in range(first, last, instructions.block):
        weights = np.int64(matrix.weights[layer, output // instructions.block].ctypes.data)
        for tile in range(tiles):
            tile_rows = min(TILE_ROWS, rows - tile * TILE_ROWS)
            operands = (
                input_size(matrix) // GROUP,
                weights,
                np.int64(activations.data[tile].ctypes.data),
                np.int64(matrix.offsets[layer].ctypes.data) + 4 * output,
                np.int64(sums[tile * TILE_ROWS].ctypes.data) + 4 * output,
                sums.strides[0],
                weights + ahead + block_bytes * tile * TILE_ROWS // rows,
                (CACHE_LINE * tile_rows + rows - 1) // rows,
            )
            multiply_tile(instructions, tile_rows, operands)
