"""From floats to integers: weights with a scale for each output, activations with a scale for each row.

A few huge activations would set a row's scale and wipe out the rest. So both sides are first rotated by the
same Hadamard matrix, which spreads such outliers over many inputs and leaves the product as it was.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_ssd.engines.native.cpu.formats import (
    FIRST_INPUT,
    GROUP,
    GROUP_PAIR,
    INT4_STEP,
    NIBBLE_ZERO,
    WeightFormat,
    store_pair,
)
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
    data: Floats  # [row, input]. For int8, the bytes of a tile start at its first row.
    scales: Floats  # [row]


@kernel
def rotate(values: Floats) -> int:
    """Rotate in place, in the widest power-of-two blocks that fit. Returns that width, by which products grow."""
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
        peaks = maximum(peaks, absolute(value))
        poison = poison + (value - value)
    peak: float = largest(peaks) + total(poison)
    return peak


@kernel
def quantize_activations(instructions: InstructionSet, format: int, values: Floats, out: Activations, row: int) -> None:
    """Make `values` that row of `out`. This overwrites them."""
    rotate(values)
    scale = _peak(values) / (instructions.zero - 1)
    out.scales[row] = scale
    inverse, zero = splat(1 / scale), splat(instructions.zero)
    if format == WeightFormat.INT4.value:
        pairs = out.data[row].view(np.int8)
        for index in range(0, len(values), GROUP_PAIR):
            first = rounded(fma(load(values, index), inverse, zero)) - zero
            second = rounded(fma(load(values, index + GROUP), inverse, zero)) - zero
            store_pair(instructions, pairs, index // GROUP_PAIR, first, second)
    else:
        tile = out.data[row - row % TILE_ROWS].view(np.uint8)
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
    instructions: InstructionSet, format: int, weights: Floats, first: int, words: Ints, scales: Floats, offsets: Ints
) -> None:
    """[output, input] floats to [output, word], for a matrix's outputs from `first` on. Overwrites `weights`."""
    for output in range(len(weights)):
        values, out = weights[output], words[output].view(np.int8)
        block = rotate(values)
        if format == WeightFormat.INT4.value:
            scale = _to_int4(instructions, values, (first + output) % instructions.lanes, out)
        else:
            scale, row_sum = _to_int8(instructions, values, out)
            offsets[output] = -instructions.zero * row_sum
        scales[output] = scale / block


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
def _to_int4(instructions: InstructionSet, values: Floats, lane: int, out: NDArray[np.int8]) -> float:
    """An integer weight is a nibble times its group's scale. Those are bounded so that no product can overflow."""
    most = min(_WEIGHT_PEAK, 2**31 // (NIBBLE_ZERO * 128 * len(values)))
    scale = _peak(values) / (_PEAK_LEVELS[0] * most)
    inverse, zero = splat(1 / scale), splat(NIBBLE_ZERO)
    # The weights take the order of the activations in the room of the first ones, which have been read by then.
    ordered, met_first = values.view(np.int8), FIRST_INPUT + lane * instructions.lane_shift
    for start in range(0, len(values), GROUP_PAIR):
        step, pair = divmod(start // GROUP_PAIR, 2)
        step_bytes = out[4 * INT4_STEP.words * step :]
        first, second = load(values, start) * inverse, load(values, start + GROUP) * inverse
        first_scale, second_scale = _group_scale(first), _group_scale(second)
        store_pair(instructions, ordered, 0, _levels(first, first_scale), _levels(second, second_scale))
        low, high = load(ordered, met_first) + zero, load(ordered, met_first + GROUP) + zero
        store(step_bytes, pair * GROUP, fma(high, splat(16), low))
        step_bytes[2 * GROUP + pair], step_bytes[2 * GROUP + 2 + pair] = int(first_scale), int(second_scale)
    return scale


@inlined
def _group_scale(weights: Any) -> Any:
    """The whole scale with the least squared error. Its sign gives the largest weight the longer side, -8."""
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
