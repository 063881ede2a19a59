"""The attention stage of a pass: finds the queries that read the same KV, and runs them in bundles.

The members of a bundle share a range of positions. Past a sliding window each has a few of its own before that range,
and in a tree or a prompt each has a few after it.
"""

from typing import Any, NamedTuple

import numpy as np

from triton_ssd.engines.native.cpu.attention import (
    BUNDLE,
    exponentiate,
    mix_values,
    mix_values_together,
    score_keys,
    score_keys_together,
)
from triton_ssd.engines.native.cpu.heads import Heads, KvCache
from triton_ssd.engines.native.cpu.jit import Floats, Ints, inlined, kernel
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.cpu.vectors import WIDTH, splat, store

_SMALLEST_BUNDLE = 3  # Two queries run as fast apart.
_TASKS_PER_THREAD = 4
_ONE: Any = np.float32(1)  # For a 1.0, Numba would compile `mix_values` once more.


class Bundles(NamedTuple):
    queries: Floats  # [group, live row * heads in a group + BUNDLE spare, padded size], and then their results
    scores: Floats  # [thread, BUNDLE, position], then a spare vector, and last the inverse of the softmax's divisor
    sums: Floats  # [thread, BUNDLE, padded size]


@kernel
def compare_rows(worker: Worker, rows: Rows, live: Ints, common: Ints) -> None:
    """Find at how many of its first positions each live row has the same slots as the one before."""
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
    worker: Worker, heads: Heads, cache: KvCache, rows: Rows, entries: Ints, live: Ints, common: Ints, bundles: Bundles
) -> None:
    """A task is all queries of a group, so that its KV is read from memory once, unless threads would go idle."""
    per_row, window = heads.queries // heads.groups, cache.window
    queries = len(live) * per_row
    fewest = (queries + BUNDLE - 1) // BUNDLE
    parts = min(fewest, (worker.threads * _TASKS_PER_THREAD + heads.groups - 1) // heads.groups)
    scores, sums = bundles.scores[worker.thread], bundles.sums[worker.thread]
    while take_task(worker, heads.groups * parts):
        group, part = divmod(current_task(worker), parts)
        keys, values = cache.keys[group], cache.values[group]
        first, last = fewest * part // parts * BUNDLE, min(queries, fewest * (part + 1) // parts * BUNDLE)
        while first < last:
            count, low, high = _gather(rows, live, common, window, per_row, first, last)
            bundle = bundles.queries[group, first:]  # What lies past `count` is computed too, and ignored.
            shared = entries[rows.paths[live[first // per_row]]][low:high]
            score_keys_together(bundle, keys, values, shared, scores, low)
            _clear(sums)
            for member in range(count):
                path, start, end = _visible(rows, live, (first + member) // per_row, window)
                own, weights = entries[path], scores[member]
                score_keys(bundle[member], keys, values, own[start:low], weights[start:])
                score_keys(bundle[member], keys, values, own[high:end], weights[high:])
                sink = heads.sinks[group * per_row + (first + member) % per_row]
                weights[-1] = 1 / exponentiate(weights[start:], end - start, sink)
                mix_values(weights[start:], values, own[start:low], sums[member], _ONE, sums[member])
            mix_values_together(scores, low, values, shared, sums)
            for member in range(count):
                path, _, end = _visible(rows, live, (first + member) // per_row, window)
                weights, scale = scores[member], scores[member, -1]
                mix_values(weights[high:], values, entries[path][high:end], sums[member], scale, bundle[member])
            first += count


@kernel
def _gather(
    rows: Rows, live: Ints, common: Ints, window: int, per_row: int, first: int, last: int
) -> tuple[int, int, int]:
    """The size of the bundle that starts at query `first`, and from which position to which all members read alike."""
    _, own_start, high = _visible(rows, live, first // per_row, window)
    count, low = 1, own_start
    while count < BUNDLE and first + count < last:
        index, head = divmod(first + count, per_row)
        if head == 0:
            _, start, _ = _visible(rows, live, index, window)
            if 2 * (min(high, common[index]) - max(low, start)) < high - low:
                break
            low, high = max(low, start), min(high, common[index])
        count += 1
    return (count, low, high) if count >= _SMALLEST_BUNDLE else (1, own_start, own_start)


@inlined
def _visible(rows: Rows, live: Ints, index: int, window: int) -> tuple[int, int, int]:
    """The path that a live row reads, and from which position to which."""
    end = rows.positions[live[index]] + 1
    return rows.paths[live[index]], max(0, end - window), end


@inlined
def _clear(sums: Floats) -> None:
    for index in range(0, sums.size, WIDTH):
        store(sums, index, splat(0.0))
