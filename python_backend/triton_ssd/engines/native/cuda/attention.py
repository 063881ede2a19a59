"""Attention straight from the KV store, in three kernels. A sliding layer's store has places, and any other's slots.

The first applies RoPE, and stores the KV. The second reads each prefix once for a whole tile of rows and all
the heads of a group, on the matrix units. The third adds each row's own suffix, and joins the partial softmaxes. A
partial one is a peak score, a sum of weights relative to it, and the values mixed by those weights.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch.nn import functional

from triton_ssd.engines.native.cuda.layout import DeviceLayout, Grid
from triton_ssd.engines.native.cuda.mixer import Resources, load_path, load_slot
from triton_ssd.engines.native.cuda.weights import check_implemented, unimplemented
from triton_ssd.engines.native.layers import Attention, Layer
from triton_ssd.engines.native.tensors import AttentionTensors

_HEADS_AT_ONCE = 8
_TILE = 64  # rows times the heads of a group
_PREFIX_BLOCK, _SUFFIX_BLOCK = 64, 16
# The most that a tile's queries and a block's keys take, so that the kernel fits 99 KiB of shared memory.
_TILE_BYTES, _BLOCK_BYTES = 32768, 16384
_LEAST_DOT = 16  # in each dimension of a product on the matrix units
_WARP_COLUMNS = 128  # A wider head takes more warps, or its registers would spill.
_MAX_WORKERS = 32
_NO_WINDOW = 2**30
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is no NaN


class _Blocks(NamedTuple):
    columns: int  # a head, padded
    tile: int
    keys: int  # of a prefix

    @classmethod
    def of(cls, sizes: Attention, dtype: torch.dtype) -> Self:
        columns = max(_LEAST_DOT, triton.next_power_of_2(sizes.head_size))
        head_bytes, group = columns * dtype.itemsize, triton.next_power_of_2(sizes.heads // sizes.kv_heads)
        tile, keys = min(_TILE, _TILE_BYTES // head_bytes), min(_PREFIX_BLOCK, _BLOCK_BYTES // head_bytes)
        return cls(columns, max(_LEAST_DOT, tile, group), max(_LEAST_DOT, keys))


def choose_grid(layers: Sequence[Layer], dtype: torch.dtype, max_rows: int, processors: int) -> Grid:
    """The tiles and splits are planned once for all layers, so they must suit each."""
    tile_rows, workers = _TILE, _MAX_WORKERS
    for layer in layers:
        if isinstance(sizes := layer.mixer, Attention):
            tile_rows = min(tile_rows, _Blocks.of(sizes, dtype).tile // (sizes.heads // sizes.kv_heads))
            workers = min(workers, triton.next_power_of_2(processors // sizes.kv_heads + 1))
    return Grid(max_rows, tile_rows, workers)


class AttentionMixer:
    def __init__(self, sizes: Attention, tensors: AttentionTensors, resources: Resources) -> None:
        check_implemented(sizes, "heads", "kv_heads", "head_size", "scale", "rotation", "window", "gated")
        check_implemented(tensors, "query", "key", "value", "out", "gate", "query_norm", "key_norm")
        if (tensors.query_norm is None) != (tensors.key_norm is None):
            raise unimplemented("norm of only the queries or only the keys")
        loader, grid = resources.loader, resources.grid
        self._sizes, self._workers, self._epsilon = sizes, grid.workers, resources.epsilon
        self._into = loader.linear(*filter(None, (tensors.query, tensors.key, tensors.value, tensors.gate)))
        self._gated = tensors.gate is not None
        norms = [gains for gains in (tensors.query_norm, tensors.key_norm) if gains is not None]
        self._norms = loader.floats(torch.stack(norms)) if norms else None
        table = None if sizes.rotation is None else resources.rotations[sizes.rotation]
        self._angles = table.angles if table else None
        self._query_scales = table.query_scales if table else None
        self._out = loader.linear(tensors.out)
        slots = resources.sizes.recent if sizes.window else resources.sizes.slots
        self._kv = resources.store(slots, 2, sizes.kv_heads, sizes.head_size)
        partials = max(grid.max_rows, grid.workers * grid.tile_rows), sizes.heads  # [row and split, head]
        self._partials = (
            resources.workspace("peaks", *partials),
            resources.workspace("sums", *partials),
            resources.workspace("mixes", *partials, sizes.head_size),
        )

    def __call__(self, layout: DeviceLayout, normed: torch.Tensor) -> torch.Tensor:
        layout = layout.by_place() if self._sizes.window else layout
        qkv = functional.linear(normed, *self._into)  # The gates follow, if there are any.
        self._rotate_and_store(layout, qkv)
        return functional.linear(self._attend(layout, qkv), *self._out)

    def _rotate_and_store(self, layout: DeviceLayout, qkv: torch.Tensor) -> None:
        """Norm and rotate queries and keys. The queries stay in `qkv`, and keys and values go to their slots."""
        sizes, half = self._sizes, self._sizes.head_size // 2
        pairs = 0 if self._angles is None else self._angles.shape[-1]
        tensors = qkv, self._norms, self._angles, self._query_scales, self._kv
        constants = qkv.shape[1], sizes.heads, sizes.kv_heads, half, pairs, _HEADS_AT_ONCE, triton.next_power_of_2(half)
        grid = len(qkv), triton.cdiv(sizes.heads + 2 * sizes.kv_heads, _HEADS_AT_ONCE)
        _rotate_and_store[grid](layout, *tensors, self._epsilon, *constants)

    def _attend(self, layout: DeviceLayout, qkv: torch.Tensor) -> torch.Tensor:
        sizes, workers = self._sizes, self._workers
        out = qkv.new_empty(len(qkv), sizes.heads * sizes.head_size)
        common = layout, qkv, self._kv, *self._partials, sizes.window or _NO_WINDOW, math.log2(math.e) * sizes.scale
        columns, tile, keys = _Blocks.of(sizes, qkv.dtype)
        heads = qkv.shape[1], sizes.heads, sizes.kv_heads, sizes.head_size, columns
        warps = triton.cdiv(columns, _WARP_COLUMNS)
        _attend_prefixes[workers, sizes.kv_heads](*common, *heads, tile, keys, num_warps=4 * warps, num_stages=2)
        constants = *heads, self._gated, workers, _SUFFIX_BLOCK
        _attend_suffixes[len(qkv), sizes.heads](*common, out, *constants, num_warps=warps)
        return out


@triton.jit
def _rotate_and_store(
    layout,
    qkv,
    norms,
    rope,
    query_scales,
    kv,
    epsilon,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    position = tl.load(layout.positions + row)
    active = position <= tl.load(layout.lasts + row)
    slot = load_slot(layout, load_path(layout, row), position, active)

    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = column < tl.where(active, HALF, 0)  # Triton 3.9's interpreter cannot broadcast `active` itself.
    if rope is not None:
        angle, rotated = rope + position * (2 * PAIRS) + column, live & (column < PAIRS)
        cos, sin = tl.load(angle, rotated, 1.0), tl.load(angle + PAIRS, rotated, 0.0)
    # The first 2 * PAIRS elements are rotated. The rest are paired among themselves, at an angle of 0.
    lower, upper = column + tl.where(column < PAIRS, 0, PAIRS), column + tl.where(column < PAIRS, PAIRS, HALF)

    inside = (head < HEADS + 2 * KV_HEADS) & (column < HALF)
    source = qkv + row * STRIDE + head * (2 * HALF)
    low, high = tl.load(source + lower, inside, 0.0).to(tl.float32), tl.load(source + upper, inside, 0.0).to(tl.float32)
    has_rope = head < HEADS + KV_HEADS
    if norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + epsilon)
        gains = norms + tl.where(head < HEADS, 0, 2 * HALF)
        low = tl.where(has_rope, low * scale * tl.load(gains + lower, inside, 0.0), low)
        high = tl.where(has_rope, high * scale * tl.load(gains + upper, inside, 0.0), high)
    if rope is not None:
        low, high = tl.where(has_rope, low * cos - high * sin, low), tl.where(has_rope, high * cos + low * sin, high)
    if query_scales is not None:
        factor = tl.where(head < HEADS, tl.load(query_scales + position, active, 1.0), 1.0)
        low, high = low * factor, high * factor

    tl.store(source + lower, low, inside & (head < HEADS))
    tl.store(source + upper, high, inside & (head < HEADS))
    stored = kv + (slot * (2 * KV_HEADS) + (head - HEADS)) * (2 * HALF)
    tl.store(stored + lower, low, inside & live & (head >= HEADS))
    tl.store(stored + upper, high, inside & live & (head >= HEADS))


@triton.jit
def _attend_prefixes(
    layout,
    qkv,
    kv,
    peaks,
    sums,
    mixes,
    window,
    scale,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    GROUP: tl.constexpr = HEADS // KV_HEADS
    group, splits = tl.program_id(1), tl.load(layout.counts + 1)
    head, column = group * GROUP + tl.arange(0, TILE) % GROUP, tl.arange(0, PADDED)[None, :]
    for work in range(tl.program_id(0), tl.load(layout.counts) * splits, tl.num_programs(0)):
        first, split = tl.load(layout.tiles + work // splits), work % splits
        row = first + tl.arange(0, TILE) // GROUP
        live = row < tl.load(layout.tiles + work // splits + 1)
        prefix, after = layout.table + tl.load(layout.prefixes + first), tl.load(layout.positions + row, live, -1) + 1
        starts, ends = tl.maximum(after - window, 0), tl.minimum(after, tl.load(layout.committed + first))
        end = tl.max(ends)
        start = tl.minimum(tl.min(tl.where(live, starts, end)), end)
        span = tl.cdiv(end - start, splits * BLOCK) * BLOCK
        start, end = start + split * span, tl.minimum(start + (split + 1) * span, end)
        slot = tl.load(prefix + start + tl.arange(0, BLOCK), start + tl.arange(0, BLOCK) < end, 0)

        cells = live[:, None] & (column < SIZE)
        queries = tl.load(qkv + (row * STRIDE + head * SIZE)[:, None] + column, cells, 0.0)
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
    layout,
    qkv,
    kv,
    peaks,
    sums,
    mixes,
    window,
    scale,
    out,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    GATED: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    position, splits = tl.load(layout.positions + row), tl.load(layout.counts + 1)
    active, suffix = position <= tl.load(layout.lasts + row), layout.table + tl.load(layout.suffixes + row)
    length = tl.where(active, position + 1 - tl.load(layout.committed + row), 0)
    start = tl.maximum(length - window, 0)
    slot = tl.load(suffix + start + tl.arange(0, BLOCK), start + tl.arange(0, BLOCK) < length, 0)
    queries = qkv + row * STRIDE + head * SIZE + column
    query = tl.load(queries, column < SIZE, 0.0).to(tl.float32)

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

    mix /= tl.where(active, total, 1.0)
    if GATED:
        mix *= tl.sigmoid(tl.load(queries + (HEADS + 2 * KV_HEADS) * SIZE, column < SIZE, 0.0).to(tl.float32))
    tl.store(out + (row * HEADS + head) * SIZE + column, mix, column < SIZE)
