"""Attention as a layer's mixer: the projections, the norms of the heads, RoPE, the KV store and the gate."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

from triton_ssd.engines.native import layers
from triton_ssd.engines.native.cpu.attention import (
    QUERY_TILE,
    AttentionBuffers,
    Heads,
    KvCache,
    attend_rows,
)
from triton_ssd.engines.native.cpu.features import HEAD_MULTIPLE, round_up
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, kernel, spliced
from triton_ssd.engines.native.cpu.loader import Loader, as_floats
from triton_ssd.engines.native.cpu.matrix import NO_MATRIX, Matrix
from triton_ssd.engines.native.cpu.memory import empty, zeros
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.cpu.rowwise import copy_padded, copy_vectors, rms_norm, sigmoid
from triton_ssd.engines.native.cpu.stream import Stream, feed, new_outputs, norm_rows, project_rows
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.cpu.vectors import WIDTH, load, splat, store
from triton_ssd.engines.native.rope import RotationTable
from triton_ssd.engines.native.tensors import AttentionTensors, Linear
from triton_ssd.engines.planning.capacity import StoreSizes

_NOT_PROJECTED = -1


class AttentionBlock(NamedTuple):
    heads: Heads
    inputs: Matrix
    out: Matrix
    buffers: AttentionBuffers


NO_ATTENTION = AttentionBlock(
    Heads(0, 0, 0, 0.0, 0.0, 0, 0, 0, empty(1), empty(1), empty(1), empty(1)),
    NO_MATRIX,
    NO_MATRIX,
    AttentionBuffers(empty(2), empty(3), empty(3), empty(3)),
)


def new_attention_buffers(mixer: layers.Attention, max_context: int, rows: int, threads: int) -> AttentionBuffers:
    padded, projected_heads = round_up(mixer.head_size, HEAD_MULTIPLE), mixer.heads + 2 * mixer.kv_heads
    if mixer.gated:
        projected_heads += mixer.heads
    return AttentionBuffers(
        projected=new_outputs(rows, projected_heads * mixer.head_size),
        queries=zeros((mixer.kv_heads, rows * mixer.heads // mixer.kv_heads + QUERY_TILE, padded), np.float32),
        scores=zeros((threads, QUERY_TILE, round_up(max_context + WIDTH + 1, WIDTH)), np.float32),
        sums=zeros((threads, QUERY_TILE, padded), np.float32),
    )


def load_attention(
    loader: Loader, mixer: layers.Attention, tensors: AttentionTensors, epsilon: float, buffers: AttentionBuffers
) -> AttentionBlock:
    linears = [tensors.query]

    def append(linear: Linear | None) -> int:
        if linear is None:
            return _NOT_PROJECTED
        linears.append(linear)
        return sum(len(each.weight) for each in linears[:-1])

    first_key = append(tensors.key)
    heads = Heads(
        queries=mixer.heads,
        groups=mixer.kv_heads,
        size=mixer.head_size,
        scale=mixer.scale,
        epsilon=epsilon,
        first_key=first_key,
        first_value=first_key if tensors.value is tensors.key else append(tensors.value),
        first_gate=append(tensors.gate),
        query_norm=loader.floats(tensors.query_norm),
        key_norm=loader.floats(tensors.key_norm),
        value_norm=loader.floats(tensors.value_norm),
        sinks=loader.floats(torch.full([mixer.heads], -torch.inf) if tensors.sinks is None else tensors.sinks),
    )
    return AttentionBlock(heads, loader.matrix(*linears), loader.matrix(tensors.out), buffers)


def new_kv_cache(
    mixer: layers.Attention, table: RotationTable | None, max_context: int, sizes: StoreSizes, kv: DTypeLike
) -> KvCache:
    slides = mixer.window is not None
    entries = sizes.recent if slides else sizes.slots
    if mixer.kv_layer is not None:
        entries = 0
    keys, values = zeros((2, mixer.kv_heads, entries, round_up(mixer.head_size, HEAD_MULTIPLE)), kv, sparse=True)
    angles, query_scales = table or (torch.empty(max_context, 2, 0), None)
    scales = empty(1) if query_scales is None else as_floats(query_scales)
    return KvCache(keys, values, slides, mixer.window or max_context, as_floats(angles), scales)


@spliced
def run_attention(
    instructions: InstructionSet,
    worker: Worker,
    stream: Stream,
    gains: Floats,
    block: AttentionBlock,
    cache: KvCache,
    rows: Rows,
    live: Ints,
    common: Ints,
) -> None:
    norm_rows(instructions, worker, stream, live, gains, block.inputs)
    project_rows(instructions, worker, stream, live, block.inputs, block.buffers.projected)
    _split_rows(worker, block, cache, rows, live)
    attend_rows(worker, block.heads, cache, rows, live, common, block.buffers)
    _join_rows(instructions, worker, stream, block, len(live))
    project_rows(instructions, worker, stream, live, block.out, stream.update)


@kernel
def _split_rows(worker: Worker, block: AttentionBlock, cache: KvCache, rows: Rows, live: Ints) -> None:
    heads, buffers = block.heads, block.buffers
    entries = rows.path_places if cache.slides else rows.slots
    scratch = buffers.sums[worker.thread, 0]
    while take_task(worker, len(live)):
        index = current_task(worker)
        row, projected = live[index], buffers.projected[index]
        position = rows.positions[row]
        _split_queries(heads, cache, position, projected, buffers.queries, index, scratch)
        if heads.first_key != _NOT_PROJECTED:
            _store_kv(heads, cache, position, entries[rows.paths[row], position], projected, scratch)


@kernel
def _join_rows(instructions: InstructionSet, worker: Worker, stream: Stream, block: AttentionBlock, rows: int) -> None:
    joined = stream.scratch[worker.thread][: block.heads.queries * block.heads.size]
    while take_task(worker, rows):
        index = current_task(worker)
        _join_heads(block.heads, block.buffers.queries, index, block.buffers.projected[index], joined)
        feed(instructions, worker.thread, stream, block.out, joined, index)


@kernel
def _split_queries(
    heads: Heads, cache: KvCache, position: int, projected: Floats, queries: Floats, index: int, head: Floats
) -> None:
    """Norm, rotate and scale the queries of the live row with this index. `head` is scratch."""
    per_row = heads.queries // heads.groups
    scale = splat(heads.scale * cache.query_scales[position] if len(cache.query_scales) else heads.scale)
    for number in range(heads.queries):
        _norm_head(heads, projected, number * heads.size, heads.query_norm, head)
        _apply_rope(head, cache.angles[position])
        query = queries[number // per_row, index * per_row + number % per_row]
        for start in range(0, len(head), WIDTH):
            store(query, start, load(head, start) * scale)


@kernel
def _store_kv(heads: Heads, cache: KvCache, position: int, entry: int, projected: Floats, head: Floats) -> None:
    """Keys and values are normed before they are rounded to the store's dtype, which they could overflow."""
    for group in range(heads.groups):
        _norm_head(heads, projected, heads.first_key + group * heads.size, heads.key_norm, head)
        _apply_rope(head, cache.angles[position])
        copy_vectors(head, cache.keys[group, entry])
        _norm_head(heads, projected, heads.first_value + group * heads.size, heads.value_norm, head)
        copy_vectors(head, cache.values[group, entry])


@kernel
def _join_heads(heads: Heads, results: Floats, index: int, projected: Floats, out: Floats) -> None:
    """`out` has a spare vector past its end."""
    per_row = heads.queries // heads.groups
    for number in range(heads.queries):
        result = results[number // per_row, index * per_row + number % per_row]
        for start in range(0, heads.size, WIDTH):
            value = load(result, start)
            if heads.first_gate != _NOT_PROJECTED:
                value = value * sigmoid(load(projected, heads.first_gate + number * heads.size + start))
            store(out, number * heads.size + start, value)


@kernel
def _norm_head(heads: Heads, projected: Floats, first: int, gains: Floats, out: Floats) -> None:
    copy_padded(projected[first : first + heads.size], out)
    rms_norm(out, gains, heads.epsilon)


@kernel
def _apply_rope(head: Floats, angles: Floats) -> None:
    cos, sin, upper = angles[0], angles[1], head[angles.shape[1] :]
    for index in range(len(cos)):
        low, high = head[index], upper[index]
        head[index] = low * cos[index] - high * sin[index]
        upper[index] = high * cos[index] + low * sin[index]
