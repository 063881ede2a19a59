"""From floats to bytes: weights with a scale for each output, activations with a scale for each row.

A few huge activations would set a row's scale and wipe out the rest. So both sides are first rotated by the
same Hadamard matrix, which spreads such outliers over many inputs and leaves the product as it was.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.native.int8.instructions import InstructionSet
from triton_ssd.engines.native.int8.jit import Floats, entry_point, kernel
from triton_ssd.engines.native.int8.tile import GROUP, TILE_ROWS
from triton_ssd.engines.native.int8.vectors import (
    WIDTH,
    absolute,
    fma,
    hadamard,
    largest,
    load,
    maximum,
    run_totals,
    splat,
    store,
    total,
)

INPUT_MULTIPLE = 64  # Inputs are padded with zeros to this, the narrowest rotation.

_WEIGHT_PEAK = 127
_RUN_ROUNDING = 2  # Rounding can add half a step to each weight of a run.
_TINY = 1e-30  # keeps a row of zeros from dividing by zero


class Activations(NamedTuple):
    data: NDArray[np.uint8]  # [tile, input / GROUP, TILE_ROWS, GROUP]
    scales: Floats  # [row]


@kernel
def rotate(values: Floats) -> int:
    """In place, in the widest power-of-two blocks that fit. Returns that width, by which products grow."""
    size = len(values)
    block = size & -size
    for index in range(0, size, WIDTH):
        store(values, index, hadamard(load(values, index)))
    stride = WIDTH
    while stride < block:
        for pair in range(size // (2 * WIDTH)):
            index = 2 * pair * WIDTH - (pair * WIDTH & (stride - 1))
            low, high = load(values, index), load(values, index + stride)
            store(values, index, low + high)
            store(values, index + stride, low - high)
        stride *= 2
    return block


@kernel
def _peak(values: Floats) -> float:
    """The largest magnitude, or NaN if any value is not finite, so that such a row spoils its logits."""
    peaks, poison = splat(_TINY), splat(0.0)
    for index in range(0, len(values), WIDTH):
        value = load(values, index)
        peaks, poison = maximum(peaks, absolute(value)), poison + (value - value)
    peak: float = largest(peaks) + total(poison)
    return peak


@kernel
def quantize_activations(instructions: InstructionSet, values: Floats, out: Activations, row: int) -> None:
    """Overwrites `values`."""
    rotate(values)
    scale = _peak(values) / (instructions.zero - 1)
    out.scales[row] = scale
    tile, inverse, zero = out.data[row // TILE_ROWS], splat(1 / scale), splat(instructions.zero)
    for index in range(0, len(values), GROUP):
        store(tile, index * TILE_ROWS + row % TILE_ROWS * GROUP, fma(load(values, index), inverse, zero))


@kernel
def _largest_run(values: Floats) -> float:
    runs = zero = splat(0.0)
    for index in range(0, len(values), WIDTH):
        value = load(values, index)
        positive = maximum(value, zero)
        runs = maximum(runs, maximum(run_totals(positive), run_totals(positive - value)))
    run: float = largest(runs)
    return run


@entry_point
def quantize_weights(instructions: InstructionSet, weights: Floats, out: NDArray[np.int8], scales: Floats) -> None:
    """[output, input] floats to bytes of the same shape. Overwrites `weights`."""
    for output in range(len(weights)):
        values = weights[output]
        block = rotate(values)
        scale = _peak(values) / _WEIGHT_PEAK
        run_scale = _largest_run(values) / (instructions.run_limit - _RUN_ROUNDING)
        if run_scale > scale:
            scale = run_scale
        scales[output] = scale / block
        inverse = splat(1 / scale)
        for index in range(0, len(values), WIDTH):
            store(out[output], index, load(values, index) * inverse)
