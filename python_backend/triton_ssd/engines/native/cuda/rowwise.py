"""The kernels between the matrix products that treat each row alone, whatever its mixer. They compute in float32."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_ssd.engines.native.layers import Activation

_GATE_BLOCK = 1024


class Update(NamedTuple):
    """What a block adds to the residual stream. It is normed first if it has gains."""

    values: torch.Tensor
    gains: torch.Tensor | None = None


def add_and_norm(hidden: torch.Tensor, update: Update, gains: torch.Tensor, epsilon: float, out: torch.Tensor) -> None:
    rows, size = hidden.shape
    _add_and_norm[rows,](hidden, *update, gains, out, epsilon, size, triton.next_power_of_2(size), num_warps=8)


def gate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    _gate[rows, triton.cdiv(size, _GATE_BLOCK)](gate_up, out, activation.linear, activation.cubic, size, _GATE_BLOCK)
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
def _gate(gate_up, out, LINEAR: tl.constexpr, CUBIC: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = gate_up + row * (2 * SIZE) + column
    gates = tl.load(source, column < SIZE, 0.0).to(tl.float32)
    ups = tl.load(source + SIZE, column < SIZE, 0.0).to(tl.float32)
    tl.store(
        out + row * SIZE + column, gates * tl.sigmoid(gates * (LINEAR + CUBIC * gates * gates)) * ups, column < SIZE
    )
