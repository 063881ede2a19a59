"""Gated DeltaNet on trees, with one state for a sequence and none for a node. `tensors.py` has the formula.

1. Each row stores its inputs at its place.
2. All that needs no state is *prepared* in parallel, for the rows and for the positions that are replayed before them:
   the convolution, the norms of queries and keys, and the two gates. It goes to a workspace, by place and in float32.
3. One walk for each sequence folds its new tokens into its state. Then one walk for each other row goes on from there.
4. The outputs are normed and gated.

Only the walks are serial. The value columns of a state do not mix, so a walk is split into narrow blocks of them. One
warp keeps such a block in its registers, and never waits for another.
"""

import torch
import triton
import triton.language as tl
from torch.nn import functional

from triton_ssd.engines.native.cuda.layout import DeviceLayout, Walk
from triton_ssd.engines.native.cuda.mixer import Resources, load_path, load_slot
from triton_ssd.engines.native.cuda.weights import check_implemented
from triton_ssd.engines.native.layers import GatedDelta
from triton_ssd.engines.native.tensors import DeltaTensors

_STORED_BLOCK = 1024  # of a row's inputs
_PREPARED_POSITIONS = 2  # at once
_WALK_COLUMNS = 16  # With keys of 128, that is 64 registers for each thread.
_WALK_WARPS = 32  # for each processor: enough to fill it. Programs take further walks in turn.
_NORMED_HEADS = 8  # at once
_WALK_FIELDS = tl.constexpr(len(Walk._fields))


class DeltaMixer:
    def __init__(self, sizes: GatedDelta, tensors: DeltaTensors, resources: Resources) -> None:
        check_implemented(sizes, "key_heads", "value_heads", "key_size", "value_size", "conv_size")
        check_implemented(tensors, "qkv", "gate", "beta", "decay", "conv", "decay_rates", "decay_biases", "norm", "out")
        loader, places, inputs = resources.loader, resources.sizes.recent, sizes.footprint.recent
        self._sizes, self._epsilon, self._processors = sizes, resources.epsilon, resources.processors
        self._into = loader.linear(tensors.qkv, tensors.beta, tensors.decay, tensors.gate)
        self._conv, self._norm = loader.floats(tensors.conv.T), loader.floats(tensors.norm)
        self._decay = loader.floats(tensors.decay_rates), loader.floats(tensors.decay_biases)
        self._out = loader.linear(tensors.out)
        self._inputs = resources.store(places, inputs)  # [place]: qkv, and then beta and decay for each value head
        self._prepared = resources.workspace("prepared", places, inputs)  # in the same order
        state = sizes.value_heads, sizes.key_size, sizes.value_size
        self._states = resources.store(resources.sizes.states, *state, dtype=torch.float32)
        self._mixed = resources.workspace("mixed", resources.grid.max_rows, sizes.value_heads, sizes.value_size)

    def __call__(self, layout: DeviceLayout, normed: torch.Tensor) -> torch.Tensor:
        layout, projected = layout.by_place(), functional.linear(normed, *self._into)
        self._prepare(layout, projected)
        self._walk(layout, len(normed))
        return functional.linear(self._norm_and_gate(layout, projected), *self._out)

    def copy_state(self, source: int, target: int) -> None:
        self._states[target] = self._states[source]

    @property
    def _heads(self) -> tuple[int, int, int, int]:
        return self._sizes.key_heads, self._sizes.value_heads, self._sizes.key_size, self._sizes.value_size

    def _prepare(self, layout: DeviceLayout, projected: torch.Tensor) -> None:
        sizes, (rows, stride), inputs = self._sizes, projected.shape, self._inputs.shape[1]
        grid = rows, triton.cdiv(inputs, _STORED_BLOCK)
        _store_inputs[grid](layout, projected, self._inputs, stride, inputs, _STORED_BLOCK)
        tensors = self._inputs, self._conv, *self._decay, self._prepared
        blocks = _PREPARED_POSITIONS, triton.next_power_of_2(max(sizes.key_size, sizes.value_size))
        grid = rows, 2 * sizes.key_heads + sizes.value_heads
        _prepare[grid](layout, *tensors, *self._heads, sizes.conv_size, *blocks, num_warps=1)

    def _walk(self, layout: DeviceLayout, rows: int) -> None:
        sizes, tensors = self._sizes, (self._prepared, self._states, self._mixed)
        blocks = triton.cdiv(sizes.value_size, _WALK_COLUMNS)
        at_once = triton.cdiv(self._processors * _WALK_WARPS, blocks * sizes.value_heads)
        grid = blocks, sizes.value_heads, min(rows, at_once)
        constants = *self._heads, triton.next_power_of_2(sizes.key_size), _WALK_COLUMNS
        _walk[grid](layout, *tensors, *constants, FOLDS=True, num_warps=1)
        _walk[grid](layout, *tensors, *constants, FOLDS=False, num_warps=1)

    def _norm_and_gate(self, layout: DeviceLayout, projected: torch.Tensor) -> torch.Tensor:
        (rows, stride), heads, size = projected.shape, self._sizes.value_heads, self._sizes.value_size
        out = projected.new_empty(rows, heads * size)
        constants = stride, heads, size, _NORMED_HEADS, triton.next_power_of_2(size)
        grid = rows, triton.cdiv(heads, _NORMED_HEADS)
        _norm_and_gate[grid](layout, self._mixed, projected, self._norm, out, self._epsilon, *constants)
        return out


@triton.jit
def _store_inputs(layout, projected, inputs, STRIDE: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(layout.positions + row)
    if position <= tl.load(layout.lasts + row):
        place = load_slot(layout, load_path(layout, row), position, True)
        values = tl.load(projected + row * STRIDE + column, column < INPUTS)
        tl.store(inputs + place * INPUTS + column, values, column < INPUTS)


@triton.jit
def _prepare(
    layout,
    inputs,
    conv,
    decay_rates,
    decay_biases,
    prepared,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    POSITIONS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program takes a row and a head of the queries, keys or values. Rows write the same for a shared ancestor."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE
    INPUTS: tl.constexpr = CHANNELS + 2 * VALUE_HEADS
    row, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    value_head = head - 2 * KEY_HEADS
    channel = tl.minimum(head, 2 * KEY_HEADS) * KEY_SIZE + tl.maximum(value_head, 0) * VALUE_SIZE + column
    inside = column < tl.where(value_head < 0, KEY_SIZE, VALUE_SIZE)
    path, end = load_path(layout, row), tl.load(layout.lasts + row) + 1
    for first in range(tl.load(layout.replays + row), end, POSITIONS):
        position = first + tl.arange(0, POSITIONS)[:, None]
        live = position < end
        total = tl.zeros([POSITIONS, BLOCK], tl.float32)
        for tap in tl.static_range(TAPS):
            earlier = position - (TAPS - 1 - tap)
            seen = live & (earlier >= 0)
            cell = load_slot(layout, path, earlier, seen) * INPUTS  # The last tap leaves the position's own.
            taken = tl.load(inputs + cell + channel, seen & inside, 0.0).to(tl.float32)
            total += taken * tl.load(conv + tap * CHANNELS + channel, inside, 0.0)
        total *= tl.sigmoid(total)
        if value_head < 0:
            scale = tl.where(head < KEY_HEADS, KEY_SIZE**-0.5, 1.0)
            total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + 1e-6) * scale
        else:
            gates = cell + CHANNELS + value_head
            beta = tl.load(inputs + gates, live, 0.0).to(tl.float32)
            decay = tl.load(inputs + gates + VALUE_HEADS, live, 0.0).to(tl.float32) + tl.load(decay_biases + value_head)
            tl.store(prepared + gates, tl.sigmoid(beta), live)
            tl.store(prepared + gates + VALUE_HEADS, tl.exp(tl.load(decay_rates + value_head) * _softplus(decay)), live)
        tl.store(prepared + cell + channel, total, live & inside)


@triton.jit
def _softplus(x):
    """A long memory has a very negative x. There 1 + exp(x) would round away the result, so a series stands in."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _walk(
    layout,
    prepared,
    states,
    mixed,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FOLDS: tl.constexpr,
):
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE
    INPUTS: tl.constexpr = CHANNELS + 2 * VALUE_HEADS
    STATE: tl.constexpr = VALUE_HEADS * KEY_SIZE * VALUE_SIZE
    head, key, column = tl.program_id(1), tl.arange(0, KEYS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_key, is_column = key < KEY_SIZE, column < VALUE_SIZE
    cells = states + (head * KEY_SIZE + key[:, None]) * VALUE_SIZE + column[None, :]
    inside = is_key[:, None] & is_column[None, :]
    queries = prepared + head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + key
    values = prepared + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + column
    betas = prepared + CHANNELS + head
    sources = queries, queries + KEY_HEADS * KEY_SIZE, values, betas, betas + VALUE_HEADS

    bounds = layout.walks if FOLDS else layout.walks + 1
    first = tl.load(bounds) + tl.program_id(2) * _WALK_FIELDS
    for walk in range(first, tl.load(bounds + 1), tl.num_programs(2) * _WALK_FIELDS):
        fields = layout.table + walk
        row, index, start = tl.load(fields), tl.load(fields + 1).to(tl.int64), tl.load(fields + 2)
        own = tl.load(layout.lasts + row)  # the row's position, or -1 if it is idle
        if start <= own:
            # The outputs go by position, from the row's own on.
            route = load_path(layout, row), own, mixed + ((row - own).to(tl.int64) * VALUE_HEADS + head) * VALUE_SIZE
            state = tl.load(cells + index * STATE, inside & (start > tl.zeros_like(key)[:, None]), 0.0)
            if FOLDS:
                for pair in range(tl.load(fields + 3), tl.load(fields + 4), 2):
                    stop = tl.load(layout.table + pair)
                    state = _advance(
                        layout, state, start, stop, route, sources, column, is_key, is_column, INPUTS, STATE // KEY_SIZE
                    )
                    tl.store(cells + tl.load(layout.table + pair + 1).to(tl.int64) * STATE, state, inside)
                    start = stop
            else:
                _advance(
                    layout, state, start, own + 1, route, sources, column, is_key, is_column, INPUTS, STATE // KEY_SIZE
                )


@triton.jit
def _advance(
    layout, state, start, stop, route, sources, column, is_key, is_column, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr
):
    """Takes in the positions from `start` to `stop`. Their loads run a step ahead, and those of their places two."""
    path, first_output, outputs = route
    last = stop - 1
    ahead = _load_step(sources, load_slot(layout, path, tl.minimum(start, last), True) * INPUTS, is_key, is_column)
    place = load_slot(layout, path, tl.minimum(start + 1, last), True)
    for position in range(start, stop):
        query, key, value, beta, decay = ahead
        ahead = _load_step(sources, place * INPUTS, is_key, is_column)
        place = load_slot(layout, path, tl.minimum(position + 2, last), True)
        state *= decay
        error = (value - tl.sum(key[:, None] * state, 0)) * beta
        state += key[:, None] * error[None, :]
        if position >= first_output:
            tl.store(
                outputs + tl.cast(position, tl.int64) * OUTPUTS + column, tl.sum(query[:, None] * state, 0), is_column
            )
    return state


@triton.jit
def _load_step(sources, offset, is_key, is_column):
    queries, keys, values, betas, decays = sources
    query, key = tl.load(queries + offset, is_key, 0.0), tl.load(keys + offset, is_key, 0.0)
    return query, key, tl.load(values + offset, is_column, 0.0), tl.load(betas + offset), tl.load(decays + offset)


@triton.jit
def _norm_and_gate(
    layout,
    mixed,
    projected,
    gains,
    out,
    epsilon,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The gates are the last of a row's projections. No walk has written an idle row's outputs, so it gets zeros."""
    row, column = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    cell, inside = head * SIZE + column, (head < HEADS) & (column < SIZE)
    live = (head < tl.where(tl.load(layout.lasts + row) >= 0, HEADS, 0)) & (column < SIZE)
    values = tl.load(mixed + row * (HEADS * SIZE) + cell, live, 0.0)
    gates = tl.load(projected + (row + 1) * STRIDE - HEADS * SIZE + cell, live, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon)
    values *= tl.load(gains + column, column < SIZE, 0.0) * gates * tl.sigmoid(gates)
    tl.store(out + row * (HEADS * SIZE) + cell, values, inside)
