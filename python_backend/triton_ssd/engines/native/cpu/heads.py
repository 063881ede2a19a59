"""Between a row's projections and its attention heads: norms, rotary positions and the KV store."""

from typing import NamedTuple

import numpy as np

from triton_ssd.engines.native.cpu.jit import Floats, Ints, Kv, kernel
from triton_ssd.engines.native.cpu.vectors import WIDTH, fma, load, splat, store, total


class Heads(NamedTuple):
    """What attention needs beside its projections."""

    queries: int
    groups: int  # KV heads
    size: int
    scale: float  # of the scores
    epsilon: float
    norms: Floats  # [layer, query or key, size], or no layers if the model has none
    rope: Floats  # [rotation, position, cos or sin, pair]
    rotations: Ints  # [layer]
    windows: Ints  # [layer]
    kv: Kv  # [layer, key or value, group, slot, padded size]


@kernel
def split_heads(
    heads: Heads, layer: int, row: int, position: int, slot: int, qkv: Floats, queries: Floats, scratch: Floats
) -> None:
    """Norm and turn one row's heads. Queries go to `queries`, keys and values to the row's slot."""
    padded, per_row = scratch[: queries.shape[2]], heads.queries // heads.groups
    cos, sin = heads.rope[heads.rotations[layer], position, 0], heads.rope[heads.rotations[layer], position, 1]
    for head in range(heads.queries + 2 * heads.groups):
        _copy_padded(qkv[head * heads.size : (head + 1) * heads.size], padded)
        is_query = head < heads.queries
        if head < heads.queries + heads.groups:
            if len(heads.norms):
                rms_norm(padded, heads.norms[layer, 0 if is_query else 1], heads.epsilon)
            _turn(padded, cos, sin)
        if is_query:
            query, scale = queries[head // per_row, row * per_row + head % per_row], splat(heads.scale)
            for index in range(0, len(padded), WIDTH):
                store(query, index, load(padded, index) * scale)
        else:
            kind, group = divmod(head - heads.queries, heads.groups)
            for index in range(0, len(padded), WIDTH):
                store(heads.kv[layer, kind, group, slot], index, load(padded, index))


@kernel
def join_heads(heads: Heads, results: Floats, row: int, out: Floats) -> None:
    per_row = heads.queries // heads.groups
    for head in range(heads.queries):
        end = len(out) if head == heads.queries - 1 else (head + 1) * heads.size
        result = results[head // per_row, row * per_row + head % per_row]
        _copy_padded(result[: heads.size], out[head * heads.size : end])


@kernel
def rms_norm(values: Floats, gains: Floats, epsilon: float) -> None:
    """In place. Past the length of `gains`, `values` is padded with zeros to whole vectors."""
    squares = splat(0.0)
    for index in range(0, len(values), WIDTH):
        squares = fma(load(values, index), load(values, index), squares)
    scale = np.float32(1 / np.sqrt(total(squares) / len(gains) + epsilon))
    for index in range(len(gains)):
        values[index] *= scale * gains[index]


@kernel
def _turn(head: Floats, cos: Floats, sin: Floats) -> None:
    """Rotary position embedding: element i pairs with element i + len(cos). Any further ones do not turn."""
    upper = head[len(cos) :]
    for index in range(len(cos)):
        low, high = head[index], upper[index]
        head[index] = low * cos[index] - high * sin[index]
        upper[index] = high * cos[index] + low * sin[index]


@kernel
def _copy_padded(source: Floats, out: Floats) -> None:
    padding = out[len(source) :]
    for index in range(len(source)):
        out[index] = source[index]
    for index in range(len(padding)):
        padding[index] = 0
