"""From floats to integers: weights with a scale for each output, activations with a scale for each row.

A few huge activations would set a row's scale and wipe out the rest. So both sides are first rotated by the
same Hadamard matrix, which spreads such outliers over many inputs and leaves the product as it was.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.native.cpu.formats import GROUP, INT4_STEP, NIBBLE_ZERO, Format
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, entry_point, inlined, kernel
from triton_ssd.engines.native.cpu.tile import TILE_ROWS
from triton_ssd.engines.native.cpu.vectors import (
    WIDTH,
    absolute,
    fma,
    hadamard,
    largest,
    load,
    maximum,
    minimum,
    rounded,
    run_totals,
    splat,
    store,
    total,
)

_WEIGHT_PEAK = 127
_RUN_ROUNDING = 2  # Rounding can add half a step to each weight of a run.
# A group's largest weight is tried at each of these levels. Past 8 it is clipped, and the others get finer steps.
_PEAK_LEVELS = (7.0, 7.3, 7.6, 7.9, 8.2, 8.5, 8.8, 9.1)
_TINY = 1e-30  # keeps a row of zeros from dividing by zero


class Activations(NamedTuple):
    data: Floats  # [row, input]. Quantized, the bytes of a tile start at its first row.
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
    tile, inverse, zero = out.data[row - row % TILE_ROWS].view(np.uint8), splat(1 / scale), splat(instructions.zero)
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
def quantize_weights(
    instructions: InstructionSet, format: int, weights: Floats, words: Ints, scales: Floats, offsets: Ints
) -> None:
    """[output, input] floats to [output, word]. Overwrites `weights`."""
    for output in range(len(weights)):
        values, out = weights[output], words[output].view(np.int8)
        block = rotate(values)
        scale, row_sum = _to_int4(values, out) if format == Format.INT4.value else _to_int8(instructions, values, out)
        scales[output], offsets[output] = scale / block, -instructions.zero * row_sum


@kernel
def _to_int8(instructions: InstructionSet, values: Floats, out: NDArray[np.int8]) -> tuple[float, int]:
    """Returns the scale, and the sum of the integers."""
    scale = _peak(values) / _WEIGHT_PEAK
    run_scale = _largest_run(values) / (instructions.run_limit - _RUN_ROUNDING)
    if run_scale > scale:
        scale = run_scale
    inverse, sums = splat(1 / scale), splat(0.0)
    for index in range(0, len(values), WIDTH):
        integers = rounded(load(values, index) * inverse)
        store(out, index, integers)
        sums = sums + integers
    return scale, int(total(sums))


@kernel
def _to_int4(values: Floats, out: NDArray[np.int8]) -> tuple[float, int]:
    """An integer is now a nibble times its group's scale. Those are bounded so that no product can overflow."""
    most = min(_WEIGHT_PEAK, 2**31 // (NIBBLE_ZERO * 128 * len(values)))
    scale, row_sum = _peak(values) / (_PEAK_LEVELS[0] * most), 0
    for start in range(0, len(values), 2 * GROUP):
        step, group = divmod(start // GROUP, 4)
        step_bytes, nibbles = out[4 * INT4_STEP.words * step :], splat(0.0)
        for half in range(2):
            weights = load(values, start + half * GROUP) * splat(1 / scale)
            own = _group_scale(weights)
            levels = _levels(weights, own)
            nibbles = fma(levels + splat(NIBBLE_ZERO), splat(16**half), nibbles)
            step_bytes[2 * GROUP + group + half] = int(own)
            row_sum += int(own * total(levels))
        store(step_bytes, group // 2 * GROUP, nibbles)
    return scale, row_sum


@inlined
def _group_scale(weights: Any) -> Any:
    """The whole number with the least squared error. Its sign gives the largest weight the longer side, -8."""
    peak = largest(absolute(weights))
    sign = np.float32(-1 if largest(weights) == peak else 1)
    best, least = np.float32(1), np.float32(np.inf)
    for level in _PEAK_LEVELS:
        scale = sign * max(np.float32(1), np.rint(peak * np.float32(1 / level)))
        errors = fma(_levels(weights, scale), splat(-scale), weights)
        error = total(errors * errors)
        if error < least:
            best, least = scale, error
    return best


@inlined
def _levels(values: Any, scale: Any) -> Any:
    nearest = rounded(values * splat(np.float32(1) / scale))
    return minimum(maximum(nearest, splat(-NIBBLE_ZERO)), splat(NIBBLE_ZERO - 1))
