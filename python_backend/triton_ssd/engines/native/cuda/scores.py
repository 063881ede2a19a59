"""Adds the shared noise of `sampling/noise.py` to rows of logits, and sums them up a *strip* of tokens at a time."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

STRIP = 128
_STRIPS_AT_ONCE = 16


class Scores(NamedTuple):
    """Scores are logits with noise. All but the first are [row, strip]."""

    noisy: torch.Tensor  # [row, strip, token]
    peaks: torch.Tensor
    sums: torch.Tensor  # of exp(score - peak)
    best: torch.Tensor  # the highest score among logits on or above the floor; infinite after a NaN
    tokens: torch.Tensor  # that has it


def score(
    logits: torch.Tensor,
    temperatures: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    floors: torch.Tensor | None,
) -> Scores:
    rows, size = logits.shape
    blocks = triton.cdiv(size, STRIP * _STRIPS_AT_ONCE)
    strips = blocks * _STRIPS_AT_ONCE
    scores = Scores(logits.new_empty(rows, strips, STRIP), *(logits.new_empty(rows, strips) for _ in range(4)))
    _score[rows, blocks](logits, temperatures, seeds, positions, floors, scores, size, _STRIPS_AT_ONCE, STRIP)
    return scores


@triton.jit
def _score(
    logits, temperatures, seeds, positions, floors, out, SIZE: tl.constexpr, STRIPS: tl.constexpr, STRIP: tl.constexpr
):
    row, strip = tl.program_id(0), tl.program_id(1) * STRIPS + tl.arange(0, STRIPS)
    token = strip[:, None] * STRIP + tl.arange(0, STRIP)[None, :]
    plain = tl.load(logits + row * SIZE + token, token < SIZE, -float("inf"))
    scores, temperature = plain, tl.load(temperatures + row)
    if temperature > 0:
        scores += temperature * noise(tl.load(seeds + row), tl.load(positions + row), token)

    allowed = scores
    if floors is not None:
        allowed = tl.where(plain >= tl.load(floors + row), scores, -float("inf"))
    allowed = tl.where(plain < float("inf"), allowed, float("inf"))
    best, place = tl.max(allowed, 1, return_indices=True)
    peak = tl.maximum(tl.max(scores, 1), -3e38)  # finite, so that a strip of banned tokens sums to 0

    cell = row * tl.num_programs(1) * STRIPS + strip
    tl.store(out.noisy + cell[:, None] * STRIP + tl.arange(0, STRIP)[None, :], scores)
    tl.store(out.peaks + cell, peak)
    tl.store(out.sums + cell, tl.sum(tl.exp(scores - peak[:, None]), 1))
    tl.store(out.best + cell, best)
    tl.store(out.tokens + cell, strip * STRIP + place)


@triton.jit
def noise(seed, position, tokens):
    request_key = _hash(seed.to(tl.uint64), tl.zeros([1], tl.uint64))
    position_key = _hash(request_key, position.to(tl.uint64))
    return _gumbel(_hash(position_key, tokens.to(tl.uint64)))


@triton.jit
def _hash(key, counter):
    bits = key + (counter + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _gumbel(bits):
    """The tokens that win have a uniform close to 1, where float32 is coarse. So that end counts down from 1."""
    steps = (bits >> 12).to(tl.int64)
    uniform, rest = (steps.to(tl.float32) + 0.5) * 2.0**-52, ((2**52 - 1 - steps).to(tl.float32) + 0.5) * 2.0**-52
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest / 4)))  # -log(1 - rest)
    return -tl.log(tl.where(rest < 1 / 64, series, -tl.log(uniform)))
