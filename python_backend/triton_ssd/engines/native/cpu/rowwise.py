"""Activations, which take vectors, and small steps on a row of floats. A NaN passes through each."""

from typing import Any

import numpy as np

from triton_ssd.engines.native.cpu.jit import Floats, Kv, inlined, kernel
from triton_ssd.engines.native.cpu.vectors import WIDTH, exp, fma, load, maximum, minimum, splat, store, total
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


@inlined
def dot(left: Floats, right: Floats, size: int) -> float:
    """Both are padded with zeros to whole vectors."""
    products = splat(0.0)
    for index in range(0, size, WIDTH):
        products = fma(load(left, index), load(right, index), products)
    product: float = total(products)
    return product


@inlined
def clear(values: Floats) -> None:
    for index in range(0, values.size, WIDTH):
        store(values, index, splat(0.0))


@inlined
def copy_vectors(source: Floats, out: Kv) -> None:
    """`source` is whole vectors long. They are rounded if `out` has float16."""
    for index in range(0, len(source), WIDTH):
        store(out, index, load(source, index))


@kernel
def rms_norm(values: Floats, gains: Floats, epsilon: float) -> None:
    """Norm in place, if there are gains. Past their length, `values` is padded with zeros to whole vectors."""
    if not len(gains):
        return
    scale = np.float32(1 / np.sqrt(dot(values, values, len(values)) / len(gains) + epsilon))
    for index in range(len(gains)):
        values[index] *= scale * gains[index]


@kernel
def copy_padded(source: Floats, out: Floats) -> None:
    padding = out[len(source) :]
    for index in range(len(source)):
        out[index] = source[index]
    for index in range(len(padding)):
        padding[index] = 0
