"""Packed int8 matrices and their product with quantized rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.native.int8.instructions import InstructionSet
from triton_ssd.engines.native.int8.jit import Floats, Ints, entry_point, kernel
from triton_ssd.engines.native.int8.memory import round_up, zeros
from triton_ssd.engines.native.int8.quantize import INPUT_MULTIPLE, Activations
from triton_ssd.engines.native.int8.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.int8.tile import CACHE_LINE, GROUP, TILE_ROWS, multiply_tile
from triton_ssd.engines.native.int8.vectors import WIDTH, fma, load, splat, store

_PREFETCH_BYTES = 2048
_TASKS_PER_THREAD = 4  # More even out a slow core; fewer keep the streams of weights long.


class Matrix(NamedTuple):
    """The same projection of every layer."""

    weights: NDArray[np.int8]  # [layer, output / lanes, input / 4, lanes, 4]
    offsets: Ints  # [layer, output]: takes the activations' zero out of the sums
    scales: Floats  # [layer, output]
    biases: Floats  # [layer, output]


def new_matrix(instructions: InstructionSet, layers: int, outputs: int, inputs: int) -> Matrix:
    outputs, inputs, lanes = round_up(outputs, WIDTH), round_up(inputs, INPUT_MULTIPLE), instructions.lanes
    return Matrix(
        zeros((layers, outputs // lanes, inputs // 4, lanes, 4), np.int8),
        zeros((layers, outputs), np.int32),
        zeros((layers, outputs), np.float32),
        zeros((layers, outputs), np.float32),
    )


@entry_point
def pack(instructions: InstructionSet, weights: NDArray[np.int8], matrix: Matrix, layer: int, first: int) -> None:
    """Write [output, input] weights, from output `first` on."""
    for index in range(len(weights)):
        block, lane = divmod(first + index, instructions.lanes)
        row, row_sum = weights[index], 0
        quads, packed = row.view(np.int32), matrix.weights[layer, block].view(np.int32)
        for quad in range(len(quads)):
            packed[quad, lane, 0] = quads[quad]
        for column in range(len(row)):
            row_sum += row[column]
        matrix.offsets[layer, first + index] = -instructions.zero * row_sum


@kernel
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
    spans = matrix.scales.shape[1] // WIDTH
    tasks = min(spans, worker.threads * _TASKS_PER_THREAD)
    sums = out.view(np.int32)
    while take_task(worker, tasks):
        task = current_task(worker)
        first, last = spans * task // tasks * WIDTH, spans * (task + 1) // tasks * WIDTH
        multiply(instructions, matrix, layer, first, last, activations, rows, sums)
        scales, biases = matrix.scales[layer], matrix.biases[layer]
        for row in range(rows):
            row_scale = splat(activations.scales[row])
            for output in range(first, last, WIDTH):
                scale = load(scales, output) * row_scale
                store(out[row], output, fma(load(sums[row], output), scale, load(biases, output)))


@kernel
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
    ahead = _PREFETCH_BYTES if tiles == 1 else block_bytes
    for output in range(first, last, instructions.lanes):
        weights = np.int64(matrix.weights[layer, output // instructions.lanes].ctypes.data)
        for tile in range(tiles):
            operands = (
                input_size(matrix) // GROUP,
                weights,
                np.int64(activations.data[tile].ctypes.data),
                np.int64(matrix.offsets[layer].ctypes.data) + 4 * output,
                np.int64(sums[tile * TILE_ROWS].ctypes.data) + 4 * output,
                sums.strides[0],
                weights + ahead + block_bytes * tile // tiles,
                (CACHE_LINE + tiles - 1) // tiles,
            )
            multiply_tile(instructions, min(TILE_ROWS, rows - tile * TILE_ROWS), operands)
