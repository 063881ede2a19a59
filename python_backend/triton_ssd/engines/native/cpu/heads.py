"""Between a row's projections and its attention heads: norms, rotary positions, the KV store and the gate."""

from typing import NamedTuple

from triton_ssd.engines.native.cpu.jit import Floats, Kv, inlined, kernel
from triton_ssd.engines.native.cpu.nonlinear import sigmoid
from triton_ssd.engines.native.cpu.norms import copy_padded, rms_norm
from triton_ssd.engines.native.cpu.vectors import WIDTH, load, splat, store

NOT_PROJECTED = -1


class Heads(NamedTuple):
    """What a layer's attention needs beside its projections and its cache."""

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
    """A layer's keys and values, and how positions bear on them."""

    keys: Kv  # [group, entry, padded size]
    values: Kv
    slides: bool  # If so, a token's *entry* is its place, and otherwise its slot.
    window: int
    angles: Floats  # [position, cos or sin, pair]
    query_scales: Floats  # [position], or empty


@kernel
def split_queries(
    heads: Heads, cache: KvCache, position: int, projected: Floats, queries: Floats, index: int, head: Floats
) -> None:
    """Norm, turn and scale the queries of the live row with this index. `head` is scratch."""
    per_row = heads.queries // heads.groups
    scale = splat(heads.scale * cache.query_scales[position] if len(cache.query_scales) else heads.scale)
    for number in range(heads.queries):
        _norm_head(heads, projected, number * heads.size, heads.query_norm, head)
        _turn(head, cache.angles[position])
        query = queries[number // per_row, index * per_row + number % per_row]
        for start in range(0, len(head), WIDTH):
            store(query, start, load(head, start) * scale)


@kernel
def store_kv(heads: Heads, cache: KvCache, position: int, entry: int, projected: Floats, head: Floats) -> None:
    """Only what has been normed is rounded to the store's dtype."""
    for group in range(heads.groups):
        _norm_head(heads, projected, heads.first_key + group * heads.size, heads.key_norm, head)
        _turn(head, cache.angles[position])
        _store_head(head, cache.keys[group, entry])
        _norm_head(heads, projected, heads.first_value + group * heads.size, heads.value_norm, head)
        _store_head(head, cache.values[group, entry])


@kernel
def join_heads(heads: Heads, results: Floats, index: int, projected: Floats, out: Floats) -> None:
    """`out` has a spare vector past its end."""
    per_row = heads.queries // heads.groups
    for number in range(heads.queries):
        result = results[number // per_row, index * per_row + number % per_row]
        for start in range(0, heads.size, WIDTH):
            value = load(result, start)
            if heads.first_gate != NOT_PROJECTED:
                value = value * sigmoid(load(projected, heads.first_gate + number * heads.size + start))
            store(out, number * heads.size + start, value)


@kernel
def _norm_head(heads: Heads, projected: Floats, first: int, gains: Floats, out: Floats) -> None:
    copy_padded(projected[first : first + heads.size], out)
    rms_norm(out, gains, heads.epsilon)


@kernel
def _turn(head: Floats, angles: Floats) -> None:
    """Rotary position embedding: element i pairs with element i + pairs. Any further ones do not turn."""
    cos, sin, upper = angles[0], angles[1], head[angles.shape[1] :]
    for index in range(len(cos)):
        low, high = head[index], upper[index]
        head[index] = low * cos[index] - high * sin[index]
        upper[index] = high * cos[index] + low * sin[index]


@inlined
def _store_head(head: Floats, out: Kv) -> None:
    for index in range(0, len(head), WIDTH):
        store(out, index, load(head, index))
