"""The kernels between the matrix products that treat each row alone. They compute in float32."""

import torch
import triton
import triton.language as tl

from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cuda.layout import Plan

_HEADS_AT_ONCE = 8
_GATE_BLOCK = 1024


def add_and_norm(
    hidden: torch.Tensor, update: torch.Tensor, gains: torch.Tensor, epsilon: float, out: torch.Tensor
) -> None:
    """hidden += update, and out = its RMS norm."""
    rows, size = hidden.shape
    block = triton.next_power_of_2(size)
    _add_and_norm[rows,](hidden, update, gains, out, epsilon, size, block, num_warps=8)


def turn_and_store(
    shape: Architecture, plan: Plan, qkv: torch.Tensor, norms: torch.Tensor | None, rope: torch.Tensor, kv: torch.Tensor
) -> None:
    """Norm and rotate queries and keys. The queries stay in `qkv`, and keys and values go to their slots."""
    half = shape.head_size // 2
    sizes = shape.heads, shape.kv_heads, half, _HEADS_AT_ONCE, triton.next_power_of_2(half)
    grid = len(qkv), triton.cdiv(shape.heads + 2 * shape.kv_heads, _HEADS_AT_ONCE)
    _turn_and_store[grid](plan, qkv, norms, rope, kv, shape.norm_epsilon, *sizes)


def gate(gate_up: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up."""
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    _gate[rows, triton.cdiv(size, _GATE_BLOCK)](gate_up, out, size, _GATE_BLOCK)
    return out


@triton.jit
def _add_and_norm(hidden, update, gains, out, epsilon, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside, cell = column < SIZE, tl.program_id(0) * SIZE + column
    gain = tl.load(gains + column, inside).to(tl.float32)
    values = tl.load(hidden + cell, inside, 0.0) + tl.load(update + cell, inside, 0.0).to(tl.float32)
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
    angle = rope + position * (2 * HALF) + column
    live = column < tl.where(active, HALF, 0)  # Triton 3.9's interpreter cannot broadcast `active` itself.
    cos, sin = tl.load(angle, live, 0.0), tl.load(angle + HALF, live, 0.0)

    inside = (head < HEADS + 2 * KV_HEADS) & (column < HALF)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * (2 * HALF) + column
    low, high = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + HALF, inside, 0.0).to(tl.float32)
    turns = head < HEADS + KV_HEADS
    if norms is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + epsilon)
        gains = norms + tl.where(head < HEADS, 0, 2 * HALF) + column
        low = tl.where(turns, low * scale * tl.load(gains, inside, 0.0), low)
        high = tl.where(turns, high * scale * tl.load(gains + HALF, inside, 0.0), high)
    low, high = tl.where(turns, low * cos - high * sin, low), tl.where(turns, high * cos + low * sin, high)

    tl.store(source, low, inside & (head < HEADS))
    tl.store(source + HALF, high, inside & (head < HEADS))
    stored = kv + (slot * (2 * KV_HEADS) + (head - HEADS)) * (2 * HALF) + column
    tl.store(stored, low, inside & live & (head >= HEADS))
    tl.store(stored + HALF, high, inside & live & (head >= HEADS))


@triton.jit
def _gate(gate_up, out, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = gate_up + row * (2 * SIZE) + column
    gates = tl.load(source, column < SIZE, 0.0).to(tl.float32)
    ups = tl.load(source + SIZE, column < SIZE, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + column, gates * tl.sigmoid(gates) * ups, column < SIZE)
