"""Runs a quantized MLP's few loudest neurons in floating point, for the rows in which they drown out the rest.

At an attention sink, such as a sequence's first token, a few neurons of an early layer write huge values to the
residual stream, and a few of the last layers take them out again. What is left decides the logits, and is hardly
larger than the error that 8 bits put on those values. Every sink uses the same neurons, so they are found at the start.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from triton_ssd.engines.native.cpu.formats import INPUT_MULTIPLE
from triton_ssd.engines.native.cpu.jit import Floats, Halves, Ints, inlined, kernel
from triton_ssd.engines.native.cpu.memory import round_up, zeros
from triton_ssd.engines.native.cpu.vectors import WIDTH, exp, fma, load, splat, store, total
from triton_ssd.engines.native.tensors import LayerTensors

_NEURONS = 64  # in each layer. With 32, SmolLM2-360M's KL divergence after one token is three times as large.
_DOMINANT_SHARE = 0.8  # of a row's sum of squares

_GATE, _UP, _DOWN = range(3)


class Outliers(NamedTuple):
    neurons: Ints  # [layer, outlier]
    weights: Halves  # [layer, outlier, _GATE, _UP or _DOWN, padded hidden]
    biases: Floats  # [layer, outlier, _GATE or _UP]


def new_outliers(layers: int, count: int, hidden: int) -> Outliers:
    return Outliers(
        zeros((layers, count), np.int32),
        zeros((layers, count, 3, round_up(hidden, INPUT_MULTIPLE)), np.uint16),
        zeros((layers, count, 2), np.float32),
    )


def find_outliers(layers: Sequence[LayerTensors], activations: Floats) -> Outliers:
    """By the [layer, row, padded neuron] activations of some sinks."""
    hidden, size = layers[0].down.weight.shape
    outliers = new_outliers(len(layers), min(_NEURONS, size), hidden)
    for layer, rows, neurons, weights, biases in zip(layers, activations, *outliers, strict=True):
        loudness = np.nansum(np.square(rows[:, :size], dtype=np.float64), axis=0)
        neurons[:] = np.argsort(-loudness, kind="stable")[: len(neurons)]
        chosen, halves = torch.from_numpy(neurons), torch.from_numpy(weights.view(np.float16))[..., :hidden]
        halves[:, _DOWN] = layer.down.weight[:, chosen].T
        for part, (weight, bias) in ((_GATE, layer.gate), (_UP, layer.up)):
            halves[:, part] = weight[chosen]
            if bias is not None:
                torch.from_numpy(biases)[:, part] = bias[chosen]
    return outliers


@kernel
def outliers_dominate(outliers: Outliers, layer: int, gated: Floats) -> bool:
    squares, theirs = splat(0.0), np.float32(0)
    for index in range(0, len(gated), WIDTH):
        squares = fma(load(gated, index), load(gated, index), squares)
    for neuron in outliers.neurons[layer]:
        theirs += gated[neuron] * gated[neuron]
    return bool(theirs > _DOMINANT_SHARE * total(squares))


@kernel
def run_outliers(outliers: Outliers, layer: int, normed: Floats, gated: Floats, hidden: Floats) -> None:
    """Take them out of `gated`, and add what they make of `normed` straight to the residual stream."""
    for outlier, neuron in enumerate(outliers.neurons[layer]):
        weights, biases = outliers.weights[layer, outlier], outliers.biases[layer, outlier]
        gates = ups = splat(0.0)
        for index in range(0, len(normed), WIDTH):
            gates = fma(load(normed, index), load(weights[_GATE], index), gates)
            ups = fma(load(normed, index), load(weights[_UP], index), ups)
        activation = swiglu(splat(total(gates) + biases[_GATE]), splat(total(ups) + biases[_UP]))
        for index in range(0, len(hidden), WIDTH):
            store(hidden, index, fma(activation, load(weights[_DOWN], index), load(hidden, index)))
        gated[neuron] = 0


@inlined
def swiglu(gate: Any, up: Any) -> Any:
    """silu(gate) * up, of two vectors."""
    return gate * up / (splat(1.0) + exp(splat(0.0) - gate))
