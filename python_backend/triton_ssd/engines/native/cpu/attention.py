"""Attention over the entries of a KV store that each row names.

Queries that read the same entries, such as a proposal's rows or the heads of one group, form a *tile*, which loads
each key and value once. They share a range of positions. Past a sliding window each has a few of its own before that
range, and in a tree or a prompt each has a few after it. Every sum has one order, in a tile or alone, so a result
depends neither on its neighbours nor on where the entries lie.
"""

from typing import Any, NamedTuple

import numpy as np

from triton_ssd.engines.native.cpu.features import HEAD_MULTIPLE
from triton_ssd.engines.native.cpu.jit import Floats, Ints, Kv, ceil_div, inlined, kernel
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.cpu.rowwise import clear
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task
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

QUERY_TILE = 4
_SMALLEST_TILE = 3  # Two queries run as fast apart as in a tile.
_TASKS_PER_THREAD = 4
_ONE: Any = np.float32(1)  # For a 1.0, Numba would compile `_mix_values` once more.


class Heads(NamedTuple):
    queries: int
    groups: int  # KV heads
    size: int
    scale: float  # of the scores
    epsilon: float
    first_key: int  # This and the next two are indices of a row's projections, which start with the queries.
    first_value: int
    first_gate: int
    query_norm: Floats  # empty if there is none, as are the next two
    key_norm: Floats
    value_norm: Floats
    sinks: Floats  # [head]. A score of -inf is no sink.


class KvCache(NamedTuple):
    keys: Kv  # [group, entry, padded size]
    values: Kv
    slides: bool  # If so, a token's *entry* is its place, and otherwise its slot.
    window: int
    angles: Floats  # [position, cos or sin, pair]
    query_scales: Floats  # [position], or empty


class AttentionBuffers(NamedTuple):
    projected: Floats  # [live row, the queries and then any keys, values and gates]
    queries: Floats  # [group, live row * heads in a group + QUERY_TILE spare, padded size], and then their results
    scores: Floats  # [thread, QUERY_TILE, position], then a spare vector, and last the inverse of the softmax's divisor
    sums: Floats  # [thread, QUERY_TILE, padded size]


@kernel
def compare_rows(worker: Worker, rows: Rows, live: Ints, common: Ints) -> None:
    while take_task(worker, max(0, len(live) - 1)):
        index = current_task(worker) + 1
        row, before = live[index], live[index - 1]
        ours, theirs = rows.slots[rows.paths[row]], rows.slots[rows.paths[before]]
        most = min(rows.positions[row], rows.positions[before]) + 1
        count = most if rows.paths[row] == rows.paths[before] else 0
        while count < most and ours[count] == theirs[count]:
            count += 1
        common[index] = count


@kernel
def attend_rows(
    worker: Worker, heads: Heads, cache: KvCache, rows: Rows, live: Ints, common: Ints, buffers: AttentionBuffers
) -> None:
    """A task is all queries of a group, so that its KV is read from memory once, unless threads would go idle."""
    per_row, window = heads.queries // heads.groups, cache.window
    entries = rows.path_places if cache.slides else rows.slots
    queries = len(live) * per_row
    fewest = ceil_div(queries, QUERY_TILE)
    parts = min(fewest, ceil_div(worker.threads * _TASKS_PER_THREAD, heads.groups))
    scores, sums = buffers.scores[worker.thread], buffers.sums[worker.thread]
    while take_task(worker, heads.groups * parts):
        group, part = divmod(current_task(worker), parts)
        keys, values = cache.keys[group], cache.values[group]
        first = fewest * part // parts * QUERY_TILE
        last = min(queries, fewest * (part + 1) // parts * QUERY_TILE)
        while first < last:
            count, low, high = _gather(rows, live, common, window, per_row, first, last)
            tile = buffers.queries[group, first:]  # What lies past `count` is computed too, and ignored.
            shared = entries[rows.paths[live[first // per_row]]][low:high]
            _score_keys_together(tile, keys, values, shared, scores, low)
            clear(sums)
            for member in range(count):
                path, start, end = _visible(rows, live, (first + member) // per_row, window)
                own, weights = entries[path], scores[member]
                _score_keys(tile[member], keys, values, own[start:low], weights[start:])
                _score_keys(tile[member], keys, values, own[high:end], weights[high:])
                sink = heads.sinks[group * per_row + (first + member) % per_row]
                weights[-1] = 1 / _exponentiate(weights[start:], end - start, sink)
                _mix_values(weights[start:], values, own[start:low], sums[member], _ONE, sums[member])
            _mix_values_together(scores, low, values, shared, sums)
            for member in range(count):
                path, _, end = _visible(rows, live, (first + member) // per_row, window)
                weights, scale = scores[member], scores[member, -1]
                _mix_values(weights[high:], values, entries[path][high:end], sums[member], scale, tile[member])
            first += count


@kernel
def _gather(
    rows: Rows, live: Ints, common: Ints, window: int, per_row: int, first: int, last: int
) -> tuple[int, int, int]:
    """The size of the tile that starts at query `first`, and the range of positions that all its members share."""
    _, own_start, high = _visible(rows, live, first // per_row, window)
    count, low = 1, own_start
    while count < QUERY_TILE and first + count < last:
        index, head = divmod(first + count, per_row)
        if head == 0:
            _, start, _ = _visible(rows, live, index, window)
            if 2 * (min(high, common[index]) - max(low, start)) < high - low:
                break
            low, high = max(low, start), min(high, common[index])
        count += 1
    return (count, low, high) if count >= _SMALLEST_TILE else (1, own_start, own_start)


@inlined
def _visible(rows: Rows, live: Ints, index: int, window: int) -> tuple[int, int, int]:
    end = rows.positions[live[index]] + 1
    return rows.paths[live[index]], max(0, end - window), end


@kernel
def _score_keys(query: Floats, keys: Kv, values: Kv, entries: Ints, scores: Floats) -> None:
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
def _score_keys_together(queries: Floats, keys: Kv, values: Kv, entries: Ints, scores: Floats, low: int) -> None:
    """`_score_keys` for QUERY_TILE queries. Their scores start at index `low`."""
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
    """Prefetch a value, so that it arrives while the keys are being scored."""
    prefetch(values, index)
    prefetch(values, index + HEAD_MULTIPLE // 2)


@kernel
def _exponentiate(scores: Floats, count: int, sink: float) -> float:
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
def _mix_values_together(weights: Floats, low: int, values: Kv, entries: Ints, sums: Floats) -> None:
    """Add to the sums of QUERY_TILE queries, as `_mix_values` would. Their weights start at index `low`."""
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
def _mix_values(weights: Floats, values: Kv, entries: Ints, sums: Floats, scale: float, out: Floats) -> None:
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
