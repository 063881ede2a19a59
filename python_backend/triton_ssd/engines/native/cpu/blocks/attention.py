"""Attention as a layer's mixer."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

from triton_ssd.engines.native import layers
from triton_ssd.engines.native.cpu.attention import BUNDLE
from triton_ssd.engines.native.cpu.bundles import Bundles, attend_rows
from triton_ssd.engines.native.cpu.features import HEAD_MULTIPLE
from triton_ssd.engines.native.cpu.heads import (
    NOT_PROJECTED,
    Heads,
    KvCache,
    join_heads,
    split_queries,
    store_kv,
)
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, kernel, spliced
from triton_ssd.engines.native.cpu.loader import Loader, as_floats
from triton_ssd.engines.native.cpu.matrix import NO_MATRIX, Matrix
from triton_ssd.engines.native.cpu.memory import empty, round_up, zeros
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.cpu.stream import Stream, feed, new_outputs, norm_rows, project_rows
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.cpu.vectors import WIDTH
from triton_ssd.engines.native.rope import RotationTable
from triton_ssd.engines.native.sizes import StoreSizes
from triton_ssd.engines.native.tensors import AttentionTensors, Linear


class AttentionBuffers(NamedTuple):
    projected: Floats  # [live row, the queries and then any keys, values and gates]
    bundles: Bundles


class AttentionBlock(NamedTuple):
    heads: Heads
    inputs: Matrix
    out: Matrix
    buffers: AttentionBuffers


NO_ATTENTION = AttentionBlock(
    Heads(0, 0, 0, 0.0, 0.0, 0, 0, 0, empty(1), empty(1), empty(1), empty(1)),
    NO_MATRIX,
    NO_MATRIX,
    AttentionBuffers(empty(2), Bundles(empty(3), empty(3), empty(3))),
)


def new_attention_buffers(mixer: layers.Attention, max_context: int, rows: int, threads: int) -> AttentionBuffers:
    padded, projected_heads = round_up(mixer.head_size, HEAD_MULTIPLE), mixer.heads + 2 * mixer.kv_heads
    if mixer.gated:
        projected_heads += mixer.heads
    bundles = Bundles(
        queries=zeros((mixer.kv_heads, rows * mixer.heads // mixer.kv_heads + BUNDLE, padded), np.float32),
        scores=zeros((threads, BUNDLE, round_up(max_context + WIDTH + 1, WIDTH)), np.float32),
        sums=zeros((threads, BUNDLE, padded), np.float32),
    )
    return AttentionBuffers(new_outputs(rows, projected_heads * mixer.head_size), bundles)


def load_attention(
    loader: Loader, mixer: layers.Attention, tensors: AttentionTensors, epsilon: float, buffers: AttentionBuffers
) -> AttentionBlock:
    linears = [tensors.query]

    def append(linear: Linear | None) -> int:
        """Returns its first output."""
        if linear is None:
            return NOT_PROJECTED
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
    """Without entries, if the layer reads another's."""
    slides = mixer.window is not None
    entries = 0 if mixer.kv_layer is not None else sizes.recent if slides else sizes.slots
    keys, values = zeros((2, mixer.kv_heads, entries, round_up(mixer.head_size, HEAD_MULTIPLE)), kv, sparse=True)
    angles, query_scales = table or (torch.empty(max_context, 2, 0), None)
    scales = empty(1) if query_scales is None else as_floats(query_scales)
    return KvCache(keys, values, slides, mixer.window or max_context, as_floats(angles), scales)


def no_kv_cache(kv: DTypeLike) -> KvCache:
    return KvCache(empty(3, kv), empty(3, kv), False, 0, empty(3), empty(1))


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
    entries = rows.path_places if cache.slides else rows.slots
    norm_rows(instructions, worker, stream, live, gains, block.inputs)
    project_rows(instructions, worker, stream, live, block.inputs, block.buffers.projected)
    _split_rows(worker, block, cache, rows, entries, live)
    attend_rows(worker, block.heads, cache, rows, entries, live, common, block.buffers.bundles)
    _join_rows(instructions, worker, stream, block, len(live))
    project_rows(instructions, worker, stream, live, block.out, stream.update)


@kernel
def _split_rows(worker: Worker, block: AttentionBlock, cache: KvCache, rows: Rows, entries: Ints, live: Ints) -> None:
    heads, bundles = block.heads, block.buffers.bundles
    scratch = bundles.sums[worker.thread, 0]
    while take_task(worker, len(live)):
        index = current_task(worker)
        row, projected = live[index], block.buffers.projected[index]
        position = rows.positions[row]
        split_queries(heads, cache, position, projected, bundles.queries, index, scratch)
        if heads.first_key != NOT_PROJECTED:
            store_kv(heads, cache, position, entries[rows.paths[row], position], projected, scratch)


@kernel
def _join_rows(instructions: InstructionSet, worker: Worker, stream: Stream, block: AttentionBlock, rows: int) -> None:
    joined = stream.scratch[worker.thread][: block.heads.queries * block.heads.size]
    while take_task(worker, rows):
        index = current_task(worker)
        join_heads(block.heads, block.buffers.bundles.queries, index, block.buffers.projected[index], joined)
        feed(instructions, worker.thread, stream, block.out, joined, index)
