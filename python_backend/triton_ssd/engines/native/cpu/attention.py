"""Attention over the entries of a KV store that each row names.

Queries that read the same entries, such as a proposal's rows or the heads of one group, form a *bundle*, which loads
each key and value once. Every sum has one order, in a bundle or alone, so a result depends neither on its
neighbours nor on where the entries lie.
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
def score_keys(query: Floats, keys: Kv, values: Kv, entries: Ints, scores: Floats) -> None:
    """`keys` and `values` are [entry, padded head], and the query is scaled."""
    size = len(query)
    for position in range(len(entries)):
        key, products = entries[position] * size, splat(0.0)
        for start in range(0, size, HEAD_MULTIPLE):
            _fetch_value(values, entries[position] * size + start)
            for offset in range(0, HEAD_MULTIPLE, WIDTH):
                products = fma(load(query, start + offset), load(keys, key + start + offset), products)
        scores[position] = total(products)


@kernel
def score_keys_together(queries: Floats, keys: Kv, values: Kv, entries: Ints, scores: Floats, low: int) -> None:
    """`score_keys` for BUNDLE queries. Their scores start at index `low`."""
    size = queries.shape[1]
    firsts, seconds, thirds, fourths = scores[0][low:], scores[1][low:], scores[2][low:], scores[3][low:]
    for position in range(len(entries)):
        first = second = third = fourth = splat(0.0)
        for start in range(0, size, HEAD_MULTIPLE):
            _fetch_value(values, entries[position] * size + start)
            for offset in range(0, HEAD_MULTIPLE, WIDTH):
                index = start + offset
                key = load(keys, entries[position] * size + index)
                first = fma(load(queries, index), key, first)
                second = fma(load(queries, size + index), key, second)
                third = fma(load(queries, 2 * size + index), key, third)
                fourth = fma(load(queries, 3 * size + index), key, fourth)
        totals = four_totals(first, second, third, fourth)
        firsts[position], seconds[position], thirds[position], fourths[position] = totals


@inlined
def _fetch_value(values: Kv, index: int) -> None:
    """So that it arrives while the keys are being scored."""
    prefetch(values, index)
    prefetch(values, index + HEAD_MULTIPLE // 2)


@kernel
def exponentiate(scores: Floats, count: int, sink: float) -> float:
    """Softmax in place, but for the division. Returns the divisor, in which `sink` counts as one more score."""
    peaks = splat(sink)
    store(scores, count, splat(-np.inf))  # pads the last vector
    for index in range(0, count, WIDTH):
        peaks = maximum(peaks, load(scores, index))
    peak, sums = splat(largest(peaks)), splat(0.0)
    for index in range(0, count, WIDTH):
        weights = exp(load(scores, index) - peak)
        store(scores, index, weights)
        sums = sums + weights
    divisor: float = total(sums) + np.exp(sink - largest(peaks))
    return divisor


@kernel
def mix_values_together(weights: Floats, low: int, values: Kv, entries: Ints, sums: Floats) -> None:
    """Add to the sums of BUNDLE queries, as `mix_values` would. Their weights start at index `low`."""
    size = values.shape[1]
    firsts, seconds, thirds, fourths = weights[0][low:], weights[1][low:], weights[2][low:], weights[3][low:]
    for index in range(0, size, WIDTH):
        first, second = load(sums, index), load(sums, size + index)
        third, fourth = load(sums, 2 * size + index), load(sums, 3 * size + index)
        for position in range(len(entries)):
            value = load(values, entries[position] * size + index)
            first = fma(splat(firsts[position]), value, first)
            second = fma(splat(seconds[position]), value, second)
            third = fma(splat(thirds[position]), value, third)
            fourth = fma(splat(fourths[position]), value, fourth)
        store(sums, index, first)
        store(sums, size + index, second)
        store(sums, 2 * size + index, third)
        store(sums, 3 * size + index, fourth)


@kernel
def mix_values(weights: Floats, values: Kv, entries: Ints, sums: Floats, scale: float, out: Floats) -> None:
    """out = (sums + weights @ values[entries]) * scale."""
    size = len(out)
    for index in range(0, size, HEAD_MULTIPLE):
        first, second = load(sums, index), load(sums, index + WIDTH)
        third, fourth = load(sums, index + 2 * WIDTH), load(sums, index + 3 * WIDTH)
        for position in range(len(entries)):
            weight, value = splat(weights[position]), entries[position] * size + index
            first = fma(weight, load(values, value), first)
            second = fma(weight, load(values, value + WIDTH), second)
            third = fma(weight, load(values, value + 2 * WIDTH), third)
            fourth = fma(weight, load(values, value + 3 * WIDTH), fourth)
        store(out, index, first * splat(scale))
        store(out, index + WIDTH, second * splat(scale))
        store(out, index + 2 * WIDTH, third * splat(scale))
        store(out, index + 3 * WIDTH, fourth * splat(scale))
