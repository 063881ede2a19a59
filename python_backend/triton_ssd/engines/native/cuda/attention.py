"""Attention straight from the KV store, in two kernels.

The first reads each prefix once for a whole tile of rows and all the heads of a group, on the matrix units. The
second adds each row's own suffix, and joins the partial softmaxes. A partial one is a peak score, a sum of weights
relative to it, and the values mixed by those weights.
"""

import math

import torch
import triton
import triton.language as tl

from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cuda.layout import Grid, Plan

_TILE = 64  # rows times the heads of a group
_PREFIX_BLOCK, _SUFFIX_BLOCK = 64, 16
_MAX_WORKERS = 32
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is no NaN


class Attention:
    def __init__(self, shape: Architecture, max_rows: int, processors: int, device: torch.device) -> None:
        group = shape.heads // shape.kv_heads
        self._shape, self._tile = shape, max(_TILE, triton.next_power_of_2(group))
        workers = min(_MAX_WORKERS, triton.next_power_of_2(max(1, processors // shape.kv_heads + 1)))
        self.grid = Grid(max_rows, self._tile // group, workers)
        self._sizes = shape.heads, shape.kv_heads, shape.head_size, max(16, triton.next_power_of_2(shape.head_size))
        partials = max(max_rows, workers * self.grid.tile_rows) * shape.heads  # [row, split, head]
        self._partials = tuple(torch.zeros(partials * size, device=device) for size in (1, 1, shape.head_size))

    def __call__(self, plan: Plan, qkv: torch.Tensor, kv: torch.Tensor, window: int) -> torch.Tensor:
        """`qkv` has the turned queries, and `kv` is one layer's store: [slot, key or value, head, size]."""
        shape, workers = self._shape, self.grid.workers
        out = qkv.new_empty(len(qkv), shape.heads * shape.head_size)
        common = plan, qkv, kv, *self._partials, window, math.log2(math.e) * shape.attention_scale
        block = _PREFIX_BLOCK if self._sizes[-1] * kv.element_size() <= 256 else _PREFIX_BLOCK // 2  # for shared memory
        _attend_prefixes[workers, shape.kv_heads](*common, *self._sizes, self._tile, block, num_warps=4, num_stages=2)
        _attend_suffixes[len(qkv), shape.heads](*common, out, *self._sizes, workers, _SUFFIX_BLOCK, num_warps=1)
        return out


@triton.jit
def _attend_prefixes(
    plan,
    qkv,
    kv,
    peaks,
    sums,
    mixes,
    window,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    GROUP: tl.constexpr = HEADS // KV_HEADS
    group, splits = tl.program_id(1), tl.load(plan.counts + 1)
    head, column = group * GROUP + tl.arange(0, TILE) % GROUP, tl.arange(0, PADDED)[None, :]
    for work in range(tl.program_id(0), tl.load(plan.counts) * splits, tl.num_programs(0)):
        first, split = tl.load(plan.tiles + work // splits), work % splits
        row = first + tl.arange(0, TILE) // GROUP
        live = row < tl.load(plan.tiles + work // splits + 1)
        prefix, after = plan.table + tl.load(plan.prefixes + first), tl.load(plan.positions + row, live, -1) + 1
        starts, ends = tl.maximum(after - window, 0), tl.minimum(after, tl.load(plan.committed + first))
        end = tl.max(ends)
        start = tl.minimum(tl.min(tl.where(live, starts, end)), end)
        span = tl.cdiv(end - start, splits * BLOCK) * BLOCK
        start, end = start + split * span, tl.minimum(start + (split + 1) * span, end)
        slot = tl.load(prefix + start + tl.arange(0, BLOCK), start + tl.arange(0, BLOCK) < end, 0)

        cells = live[:, None] & (column < SIZE)
        queries = tl.load(qkv + (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * SIZE + column, cells, 0.0)
        peak, total = tl.full([TILE], _NO_SCORE, tl.float32), tl.zeros([TILE], tl.float32)
        mix = tl.zeros([TILE, PADDED], tl.float32)
        for offset in range(start, end, BLOCK):
            position = offset + tl.arange(0, BLOCK)
            keys = kv + (slot.to(tl.int64) * (2 * KV_HEADS) + group)[:, None] * SIZE + column
            slot = tl.load(prefix + position + BLOCK, position + BLOCK < end, 0)  # a block ahead of its use
            stored = (position < end)[:, None] & (column < SIZE)
            scores = tl.dot(queries, tl.trans(tl.load(keys, stored, 0.0)), input_precision="ieee") * scale
            values = tl.load(keys + KV_HEADS * SIZE, stored, 0.0)
            seen = (starts[:, None] <= position[None, :]) & (position[None, :] < ends[:, None])
            scores = tl.where(seen, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            mix = tl.dot(weights.to(values.dtype), values, mix * shrink[:, None], input_precision="ieee")
            peak, total = higher, total * shrink + tl.sum(weights, 1)

        partial = (row * splits + split) * HEADS + head
        tl.store(peaks + partial, peak, live)
        tl.store(sums + partial, total, live)
        tl.store(mixes + partial[:, None] * SIZE + column, mix, cells)


@triton.jit
def _attend_suffixes(
    plan,
    qkv,
    kv,
    peaks,
    sums,
    mixes,
    window,
    scale,
    out,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    position, splits = tl.load(plan.positions + row), tl.load(plan.counts + 1)
    active, suffix = position <= tl.load(plan.lasts + row), plan.table + tl.load(plan.suffixes + row)
    length = tl.where(active, position + 1 - tl.load(plan.committed + row), 0)
    start = tl.maximum(length - window, 0)
    slot = tl.load(suffix + start + tl.arange(0, BLOCK), start + tl.arange(0, BLOCK) < length, 0)
    query = tl.load(qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + column, column < SIZE, 0.0).to(tl.float32)

    split = tl.arange(0, MAX_SPLITS)
    partial, written = (row * splits + split) * HEADS + head, split < tl.where(active, splits, 0)
    parts = tl.load(mixes + partial[:, None] * SIZE + column[None, :], written[:, None] & (column < SIZE)[None, :], 0.0)
    scores = tl.load(peaks + partial, written, _NO_SCORE)
    peak = tl.max(scores)
    shares = tl.exp2(scores - peak)
    total, mix = tl.sum(shares * tl.load(sums + partial, written, 0.0)), tl.sum(shares[:, None] * parts, 0)

    for offset in range(start, length, BLOCK):
        depth = offset + tl.arange(0, BLOCK)
        keys = kv + (slot.to(tl.int64) * (2 * KV_HEADS) + head // (HEADS // KV_HEADS))[:, None] * SIZE + column[None, :]
        slot = tl.load(suffix + depth + BLOCK, depth + BLOCK < length, 0)
        stored = (depth < length)[:, None] & (column < SIZE)[None, :]
        values = tl.load(keys + KV_HEADS * SIZE, stored, 0.0).to(tl.float32)
        own = tl.sum(tl.load(keys, stored, 0.0).to(tl.float32) * query[None, :], 1) * scale
        own = tl.where(depth < length, own, -float("inf"))
        higher = tl.maximum(peak, tl.max(own))
        weights, shrink = tl.exp2(own - higher), tl.exp2(peak - higher)
        mix = mix * shrink + tl.sum(weights[:, None] * values, 0)
        peak, total = higher, total * shrink + tl.sum(weights)

    tl.store(out + (row * HEADS + head) * SIZE + column, mix / tl.where(active, total, 1.0), column < SIZE)
