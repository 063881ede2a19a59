"""The nonlinear functions, of vectors. A NaN passes through each."""

from typing import Any

from triton_ssd.engines.native.cpu.jit import inlined
from triton_ssd.engines.native.cpu.vectors import exp, fma, maximum, minimum, splat
from triton_ssd.engines.native.layers import Activation

_TANH_LIMIT = 9.0  # From here on, tanh is 1 in float32.
_TANH_DEPTH = 14  # enough for float32 up to that limit


@inlined
def activate(activation: Activation, gate: Any, up: Any) -> Any:
    gate, up = minimum(splat(activation.limit), gate), _clamp(up, activation.limit)
    slope = fma(splat(-activation.cubic) * gate, gate, splat(-activation.linear))
    return gate / (splat(1.0) + exp(slope * gate)) * (up + splat(activation.offset))


@inlined
def sigmoid(value: Any) -> Any:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - value))


@inlined
def silu(value: Any) -> Any:
    return value / (splat(1.0) + exp(splat(0.0) - value))


@inlined
def tanh(value: Any) -> Any:
    """The continued fraction x / (1 + x² / (3 + x² / (5 + ...))). Unlike a formula with exp, it is precise near 0."""
    value = _clamp(value, _TANH_LIMIT)
    square, numerator, denominator = value * value, splat(2.0 * _TANH_DEPTH + 1), splat(1.0)
    for depth in range(_TANH_DEPTH - 1, -1, -1):
        numerator, denominator = fma(splat(2.0 * depth + 1), numerator, square * denominator), numerator
    return value * denominator / numerator


@inlined
def _clamp(value: Any, limit: float) -> Any:
    return maximum(splat(-limit), minimum(splat(limit), value))
