"""The kernels between the matrix products that treat each row alone. They compute in float32."""

import torch
import triton
import triton.language as tl

from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cuda.layout import Plan
from triton_ssd.engines.native.families import Activation

_HEADS_AT_ONCE = 8
_GATE_BLOCK = 1024


def add_and_norm(
    hidden: torch.Tensor,
    update: torch.Tensor,
    update_gains: torch.Tensor,
    gains: torch.Tensor,
    epsilon: float,
    out: torch.Tensor,
) -> None:
    """hidden += update, which is normed first if it has gains, and out = the RMS norm of that."""
    rows, size = hidden.shape
    block = triton.next_power_of_2(size)
    its_gains = update_gains if len(update_gains) else None
    _add_and_norm[rows,](hidden, update, its_gains, gains, out, epsilon, size, block, num_warps=8)


def turn_and_store(
    shape: Architecture, plan: Plan, qkv: torch.Tensor, norms: torch.Tensor | None, rope: torch.Tensor, kv: torch.Tensor
) -> None:
    """Norm and rotate queries and keys. The queries stay in `qkv`, and keys and values go to their slots."""
    half = shape.head_size // 2
    sizes = shape.heads, shape.kv_heads, half, rope.shape[-1], _HEADS_AT_ONCE, triton.next_power_of_2(half)
    grid = len(qkv), triton.cdiv(shape.heads + 2 * shape.kv_heads, _HEADS_AT_ONCE)
    _turn_and_store[grid](plan, qkv, norms, rope, kv, shape.norm_epsilon, *sizes)


def gate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    """activation(gate) * up."""
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    _gate[rows, triton.cdiv(size, _GATE_BLOCK)](gate_up, out, *activation, size, _GATE_BLOCK)
    return out


@triton.jit
def _add_and_norm(hidden, update, update_gains, gains, out, epsilon, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside, cell = column < SIZE, tl.program_id(0) * SIZE + column
    gain, added = tl.load(gains + column, inside), tl.load(update + cell, inside, 0.0).to(tl.float32)
    if update_gains is not None:
        added *= tl.rsqrt(tl.sum(added * added) / SIZE + epsilon) * tl.load(update_gains + column, inside, 0.0)
    values = tl.load(hidden + cell, inside, 0.0) + added
    tl.store(hidden + cell, values, inside)
    tl.store(out + cell, values * tl.rsqrt(tl.sum(values * values) / SIZE + epsilon) * gain, inside)


@triton.jit
def _turn_and_store(
    plan,
    qkv,
    norms,
    rope,
    kv,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    position, committed = tl.load(plan.positions + row), tl.load(plan.committed + row)
    entry = (
        tl.where(position < committed, tl.load(plan.prefixes + row), tl.load(plan.suffixes + row) - committed)
        + position
    )
    active = position <= tl.load(plan.lasts + row)
    slot = tl.load(plan.table + entry, active, 0).to(tl.int64)

    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    angle = rope + position * (2 * PAIRS) + column
    live = column < tl.where(active, HALF, 0)  # Triton 3.9's interpreter cannot broadcast `active` itself.
    cos, sin = tl.load(angle, live & (column < PAIRS), 1.0), tl.load(angle + PAIRS, live & (column < PAIRS), 0.0)
    # The first 2 * PAIRS elements turn. The rest are paired among themselves, at an angle of 0.
    lower, upper = column + tl.where(column < PAIRS, 0, PAIRS), column + tl.where(column < PAIRS, PAIRS, HALF)

    inside = (head < HEADS + 2 * KV_HEADS) & (column < HALF)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * (2 * HALF)
    low, high = tl.load(source + lower, inside, 0.0).to(tl.float32), tl.load(source + upper, inside, 0.0).to(tl.float32)
    turns = head < HEADS + KV_HEADS
    if norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + epsilon)
        gains = norms + tl.where(head < HEADS, 0, 2 * HALF)
        low = tl.where(turns, low * scale * tl.load(gains + lower, inside, 0.0), low)
        high = tl.where(turns, high * scale * tl.load(gains + upper, inside, 0.0), high)
    low, high = tl.where(turns, low * cos - high * sin, low), tl.where(turns, high * cos + low * sin, high)

    tl.store(source + lower, low, inside & (head < HEADS))
    tl.store(source + upper, high, inside & (head < HEADS))
    stored = kv + (slot * (2 * KV_HEADS) + (head - HEADS)) * (2 * HALF)
    tl.store(stored + lower, low, inside & live & (head >= HEADS))
    tl.store(stored + upper, high, inside & live & (head >= HEADS))


@triton.jit
def _gate(gate_up, out, LINEAR: tl.constexpr, CUBIC: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = gate_up + row * (2 * SIZE) + column
    gates = tl.load(source, column < SIZE, 0.0).to(tl.float32)
    ups = tl.load(source + SIZE, column < SIZE, 0.0).to(tl.float32)
    tl.store(
        out + row * SIZE + column, gates * tl.sigmoid(gates * (LINEAR + CUBIC * gates * gates)) * ups, column < SIZE
    )
