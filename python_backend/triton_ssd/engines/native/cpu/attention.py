"""Attention over the KV slots that each row names.

Queries that read the same slots, such as a proposal's rows or the heads of one group, form a *bundle*, which loads
each key and value once. Every sum has one order, in a bundle or alone, so a result depends neither on its
neighbours nor on where the slots lie.
"""

import numpy as np

from triton_ssd.engines.native.cpu.features import HEAD_MULTIPLE
from triton_ssd.engines.native.cpu.jit import Floats, Ints, Kv, inlined, kernel
from triton_ssd.engines.native.cpu.vectors import (
    WIDTH,
    exp,
    fma,
    four_totals,
    largest,
    load,
    maximum,
    prefetch,
    splat,
    store,
    total,
)

BUNDLE = 4


@kernel
def score_keys(query: Floats, keys: Kv, values: Kv, slots: Ints, scores: Floats) -> None:
    """`keys` and `values` are [slot, padded head], and the query is scaled."""
    size = len(query)
    for position in range(len(slots)):
        key, products = slots[position] * size, splat(0.0)
        for start in range(0, size, HEAD_MULTIPLE):
            _fetch_value(values, slots[position] * size + start)
            for offset in range(0, HEAD_MULTIPLE, WIDTH):
                products = fma(load(query, start + offset), load(keys, key + start + offset), products)
        scores[position] = total(products)


@kernel
def score_keys_together(queries: Floats, keys: Kv, values: Kv, slots: Ints, scores: Floats) -> None:
    """`score_keys` for BUNDLE queries."""
    size = queries.shape[1]
    for position in range(len(slots)):
        first = second = third = fourth = splat(0.0)
        for start in range(0, size, HEAD_MULTIPLE):
            _fetch_value(values, slots[position] * size + start)
            for offset in range(0, HEAD_MULTIPLE, WIDTH):
                index = start + offset
                key = load(keys, slots[position] * size + index)
                first = fma(load(queries, index), key, first)
                second = fma(load(queries, size + index), key, second)
                third = fma(load(queries, 2 * size + index), key, third)
                fourth = fma(load(queries, 3 * size + index), key, fourth)
        totals = four_totals(first, second, third, fourth)
        scores[0, position], scores[1, position], scores[2, position], scores[3, position] = totals


@inlined
def _fetch_value(values: Kv, index: int) -> None:
    """So that it arrives while the keys are being scored."""
    prefetch(values, index)
    prefetch(values, index + HEAD_MULTIPLE // 2)


@kernel
def exponentiate(scores: Floats, count: int) -> float:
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
def mix_values_together(weights: Floats, values: Kv, slots: Ints, sums: Floats) -> None:
    """Start the sums of BUNDLE queries, for `mix_values` to finish."""
    size = values.shape[1]
    for index in range(0, size, WIDTH):
        first = second = third = fourth = splat(0.0)
        for position in range(len(slots)):
            value = load(values, slots[position] * size + index)
            first = fma(splat(weights[0, position]), value, first)
            second = fma(splat(weights[1, position]), value, second)
            third = fma(splat(weights[2, position]), value, third)
            fourth = fma(splat(weights[3, position]), value, fourth)
        store(sums, index, first)
        store(sums, size + index, second)
        store(sums, 2 * size + index, third)
        store(sums, 3 * size + index, fourth)


@kernel
def mix_values(weights: Floats, values: Kv, slots: Ints, sums: Floats, scale: float, out: Floats) -> None:
    """out = (sums + weights @ values[slots]) * scale."""
    size = len(out)
    for index in range(0, size, HEAD_MULTIPLE):
        first, second = load(sums, index), load(sums, index + WIDTH)
        third, fourth = load(sums, index + 2 * WIDTH), load(sums, index + 3 * WIDTH)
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
