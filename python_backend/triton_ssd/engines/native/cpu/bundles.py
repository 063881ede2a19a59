"""The attention stage of a pass: finds the queries that read the same KV, and runs them in bundles."""

from typing import NamedTuple

from triton_ssd.engines.native.cpu.attention import (
    BUNDLE,
    exponentiate,
    mix_values,
    mix_values_together,
    score_keys,
    score_keys_together,
)
from triton_ssd.engines.native.cpu.heads import Heads
from triton_ssd.engines.native.cpu.jit import Floats, Ints, inlined, kernel
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task

_SMALLEST_BUNDLE = 3  # Two queries run as fast apart.
_TASKS_PER_THREAD = 4


class Attention(NamedTuple):
    queries: Floats  # [group, row * heads in a group + BUNDLE spare, padded size], and then their results
    common: Ints  # [row]: at how many of its first positions a row reads the same slots as the row before
    scores: Floats  # [thread, BUNDLE, position], then a spare vector, and last the inverse of the softmax's divisor
    sums: Floats  # [thread, BUNDLE, padded size]


@kernel
def compare_rows(worker: Worker, rows: Rows, common: Ints) -> None:
    while take_task(worker, max(0, len(rows.tokens) - 1)):
        row = current_task(worker) + 1
        ours, theirs = rows.slots[rows.paths[row]], rows.slots[rows.paths[row - 1]]
        most = min(rows.positions[row], rows.positions[row - 1]) + 1
        count = most if rows.paths[row] == rows.paths[row - 1] else 0
        while count < most and ours[count] == theirs[count]:
            count += 1
        common[row] = count


@kernel
def attend_rows(worker: Worker, heads: Heads, layer: int, rows: Rows, attention: Attention) -> None:
    """A task is all queries of a group, so that its KV is read from memory once, unless threads would go idle."""
    per_row, window = heads.queries // heads.groups, heads.windows[layer]
    queries = len(rows.tokens) * per_row
    bundles = (queries + BUNDLE - 1) // BUNDLE
    parts = min(bundles, (worker.threads * _TASKS_PER_THREAD + heads.groups - 1) // heads.groups)
    scores, sums = attention.scores[worker.thread], attention.sums[worker.thread]
    while take_task(worker, heads.groups * parts):
        group, part = divmod(current_task(worker), parts)
        keys, values = heads.kv[layer, 0, group], heads.kv[layer, 1, group]
        first, last = bundles * part // parts * BUNDLE, min(queries, bundles * (part + 1) // parts * BUNDLE)
        while first < last:
            count, shared = _gather(rows, attention.common, window, per_row, first, last)
            bundle = attention.queries[group, first:]  # What lies past `count` is computed too, and ignored.
            path, start, _ = _visible(rows, first // per_row, window)
            together = rows.slots[path][start : start + shared]
            score_keys_together(bundle, keys, values, together, scores)
            for member in range(count):
                path, start, end = _visible(rows, (first + member) // per_row, window)
                weights = scores[member]
                score_keys(bundle[member], keys, values, rows.slots[path][start + shared : end], weights[shared:])
                weights[-1] = 1 / exponentiate(weights, end - start)
            mix_values_together(scores, values, together, sums)
            for member in range(count):
                path, start, end = _visible(rows, (first + member) // per_row, window)
                weights, apart = scores[member], rows.slots[path][start + shared : end]
                mix_values(weights[shared:], values, apart, sums[member], weights[-1], bundle[member])
            first += count


@kernel
def _gather(rows: Rows, common: Ints, window: int, per_row: int, first: int, last: int) -> tuple[int, int]:
    """The size of the bundle that starts at query `first`, and how many of its first slots all members read."""
    count, shared = 1, min(rows.positions[first // per_row] + 1, window)
    while count < BUNDLE and first + count < last:
        row, head = divmod(first + count, per_row)
        if head == 0:
            slid = max(rows.positions[row], rows.positions[row - 1]) >= window  # so they start at different slots
            if slid or 2 * common[row] < shared:
                break
            shared = min(shared, common[row])
        count += 1
    return (count, shared) if count >= _SMALLEST_BUNDLE else (1, 0)


@inlined
def _visible(rows: Rows, row: int, window: int) -> tuple[int, int, int]:
    """The path that a row reads, and from which position to which."""
    end = rows.positions[row] + 1
    return rows.paths[row], max(0, end - window), end
