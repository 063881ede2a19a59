"""Attention for one head of one row, over the KV slots that the row names.

Every sum runs over positions in order, so the result does not depend on where the slots lie.
"""

import numpy as np

from triton_ssd.engines.native.int8.jit import Floats, Halves, Ints, kernel
from triton_ssd.engines.native.int8.vectors import WIDTH, exp, fma, largest, load, maximum, splat, store, total

HEAD_MULTIPLE = 4 * WIDTH  # Heads are padded with zeros to this, the span of `_mix_values`.


@kernel
def attend(query: Floats, keys: Halves, values: Halves, slots: Ints, scores: Floats) -> None:
    """Replace the scaled `query` by its result. `keys` and `values` are [slot, padded head]."""
    _score_keys(query, keys, slots, scores)
    weight = _exponentiate(scores, len(slots))
    _mix_values(scores, values, slots, 1 / weight, query)


@kernel
def _score_keys(query: Floats, keys: Halves, slots: Ints, scores: Floats) -> None:
    size = len(query)
    for position in range(len(slots)):
        key = slots[position] * size
        even = odd = splat(0.0)
        for index in range(0, size, HEAD_MULTIPLE):
            even = fma(load(query, index), load(keys, key + index), even)
            odd = fma(load(query, index + WIDTH), load(keys, key + index + WIDTH), odd)
            even = fma(load(query, index + 2 * WIDTH), load(keys, key + index + 2 * WIDTH), even)
            odd = fma(load(query, index + 3 * WIDTH), load(keys, key + index + 3 * WIDTH), odd)
        scores[position] = total(even + odd)


@kernel
def _exponentiate(scores: Floats, count: int) -> float:
    """Softmax in place, but for the division. Returns the divisor."""
    peaks = splat(-np.inf)
    store(scores, count, peaks)  # pads the last vector
    for index in range(0, count, WIDTH):
        peaks = maximum(peaks, load(scores, index))
    peak, sums = splat(largest(peaks)), splat(0.0)
    for index in range(0, count, WIDTH):
        weights = exp(load(scores, index) - peak)
        store(scores, index, weights)
        sums = sums + weights
    divisor: float = total(sums)
    return divisor


@kernel
def _mix_values(weights: Floats, values: Halves, slots: Ints, scale: float, out: Floats) -> None:
    size = len(out)
    for index in range(0, size, HEAD_MULTIPLE):
        first = second = third = fourth = splat(0.0)
        for position in range(len(slots)):
            weight, value = splat(weights[position]), slots[position] * size + index
            first = fma(weight, load(values, value), first)
            second = fma(weight, load(values, value + WIDTH), second)
            third = fma(weight, load(values, value + 2 * WIDTH), third)
            fourth = fma(weight, load(values, value + 3 * WIDTH), fourth)
        store(out, index, first * splat(scale))
        store(out, index + WIDTH, second * splat(scale))
        store(out, index + 2 * WIDTH, third * splat(scale))
        store(out, index + 3 * WIDTH, fourth * splat(scale))
