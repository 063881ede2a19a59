"""Finds the lowest logit that top-k, top-p and min-p keep, without sorting the vocabulary.

Both top-k and top-p ask for the highest floor above which the tokens weigh enough. The search settles a hexadecimal
digit of that floor's bits in each of 8 passes. All tokens on the floor are kept.
"""

import torch
import triton
import triton.language as tl

_BLOCK = 2048
_DIGITS = tl.constexpr(16)
_SIGN = tl.constexpr(2**31)


def find_floors(
    logits: torch.Tensor, temperatures: torch.Tensor, top_ks: torch.Tensor, top_ps: torch.Tensor, margins: torch.Tensor
) -> torch.Tensor:
    """Returns each row's floor. A top-k or a top-p of 0 is off, and so is an infinite margin."""
    peaks = logits.amax(dim=1)
    floors = torch.full_like(peaks, -torch.inf)
    _raise_floors(logits, floors, top_ks.clamp(max=logits.shape[1]), None, None)
    _raise_floors(logits, floors, top_ps, peaks, temperatures)
    return torch.maximum(floors, peaks - margins)


def _raise_floors(
    logits: torch.Tensor,
    floors: torch.Tensor,
    amounts: torch.Tensor,
    peaks: torch.Tensor | None,
    temperatures: torch.Tensor | None,
) -> None:
    """With peaks and temperatures, an amount is a share of the probability above the floor. Without, it is a count."""
    rows, size = logits.shape
    blocks = triton.cdiv(size, _BLOCK)
    keys, goals = torch.zeros_like(floors, dtype=torch.int64), amounts.clone()
    weights = logits.new_empty(rows, blocks, _DIGITS.value)
    for shift in range(28, -1, -4):
        _weigh[rows, blocks](logits, floors, amounts, peaks, temperatures, keys, weights, shift, size, _BLOCK)
        shares = peaks is not None and shift == 28
        _narrow[rows,](weights, amounts, goals, keys, floors, shift, shares, blocks, triton.next_power_of_2(blocks))


@triton.jit(do_not_specialize=["shift"])
def _weigh(logits, floors, amounts, peaks, temperatures, keys, weights, shift, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """What one block of tokens weighs above each value that the next digit can have."""
    row, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if tl.load(amounts + row) > 0:
        values = tl.load(logits + row * SIZE + token, token < SIZE, -float("inf"))
        weight = tl.where((token < SIZE) & (values >= tl.load(floors + row)), 1.0, 0.0)
        if peaks is not None:
            weight *= tl.exp((values - tl.load(peaks + row)) / tl.load(temperatures + row))
        digit = tl.arange(0, _DIGITS)
        tried = (tl.load(keys + row) + (digit.to(tl.int64) << shift) - _SIGN).to(tl.int32)
        above = _in_order(values.to(tl.int32, bitcast=True))[None, :] >= tried[:, None]
        cell = (row * tl.num_programs(1) + tl.program_id(1)) * _DIGITS + digit
        tl.store(weights + cell, tl.sum(tl.where(above, weight[None, :], 0.0), 1))


@triton.jit(do_not_specialize=["shift"])
def _narrow(
    weights, amounts, goals, keys, floors, shift, SHARES: tl.constexpr, BLOCKS: tl.constexpr, PADDED: tl.constexpr
):
    row, block, digit = tl.program_id(0), tl.arange(0, PADDED)[:, None], tl.arange(0, _DIGITS)[None, :]
    if tl.load(amounts + row) > 0:
        sums = tl.sum(tl.load(weights + (row * BLOCKS + block) * _DIGITS + digit, block < BLOCKS, 0.0), 0)
        goal = tl.load(goals + row)
        if SHARES:
            goal = tl.load(amounts + row) * tl.max(sums)
            tl.store(goals + row, goal)
        key = tl.load(keys + row) + (tl.maximum(tl.sum((sums >= goal).to(tl.int64)) - 1, 0) << shift)
        tl.debug_barrier()  # Every thread has read the key before one writes it.
        tl.store(keys + row, key)
        if shift == 0:
            tl.store(floors + row, _in_order((key - _SIGN).to(tl.int32)).to(tl.float32, bitcast=True))


@triton.jit
def _in_order(bits):
    """Between a float's bits and an integer that sorts as the float does, either way."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
