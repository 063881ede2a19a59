"""Runs a quantized MLP's few loudest neurons in floating point, for the rows in which they drown out the rest.

At an attention sink, such as a sequence's first token, a few neurons of an early layer write huge values to the
residual stream, and a few of the last layers take them out again. What is left decides the logits, and is hardly
larger than the error that 8 bits put on those values. Every sink uses the same neurons, so they are found at the start.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from triton_ssd.checkpoints.tensors.deferred import blocks
from triton_ssd.engines.native.cpu.formats import INPUT_MULTIPLE
from triton_ssd.engines.native.cpu.jit import Floats, Halves, Ints, inlined, kernel
from triton_ssd.engines.native.cpu.memory import round_up, zeros
from triton_ssd.engines.native.cpu.vectors import WIDTH, exp, fma, load, splat, store, total
from triton_ssd.engines.native.families import Activation
from triton_ssd.engines.native.tensors import Expert, LayerTensors

_NEURONS = 64  # in each layer. With 32, SmolLM2-360M's KL divergence after one token is three times as large.
_DOMINANT_SHARE = 0.8  # of a row's sum of squares

_GATE, _UP, _DOWN = range(3)


class Outliers(NamedTuple):
    experts: Ints  # [layer, outlier]
    neurons: Ints  # [layer, outlier]
    weights: Halves  # [layer, outlier, _GATE, _UP or _DOWN, padded hidden]
    biases: Floats  # [layer, outlier, _GATE or _UP]


def new_outliers(layers: int, count: int, hidden: int) -> Outliers:
    return Outliers(
        zeros((layers, count), np.int32),
        zeros((layers, count), np.int32),
        zeros((layers, count, 3, round_up(hidden, INPUT_MULTIPLE)), np.uint16),
        zeros((layers, count, 2), np.float32),
    )


def find_outliers(layers: Sequence[LayerTensors], activations: Floats) -> Outliers:
    """By the [layer, row, expert, padded neuron] activations of some sinks."""
    hidden, size = layers[0].experts[0].down.weight.shape
    outliers = new_outliers(len(layers), min(_NEURONS, size), hidden)
    for layer, rows, experts, neurons, weights, biases in zip(layers, activations, *outliers, strict=True):
        loudness = sum(np.nan_to_num(np.square(row[:, :size], dtype=np.float64)) for row in rows)
        experts[:], neurons[:] = np.divmod(np.argsort(-loudness, axis=None, kind="stable")[: len(neurons)], size)
        for expert in np.unique(experts):
            own = experts == expert
            weights[own, :, :hidden], biases[own] = _read_neurons(layer.experts[expert], neurons[own])
    return outliers


def _read_neurons(expert: Expert, neurons: Ints) -> tuple[Halves, Floats]:
    """Their weights and their biases, as `Outliers` has them."""
    chosen, biases = torch.from_numpy(neurons).long(), torch.zeros(len(neurons), 2)
    weights = torch.empty(len(neurons), 3, len(expert.down.weight), dtype=torch.float16)
    weights[:, _DOWN] = torch.cat([block[:, chosen] for block in blocks(expert.down.weight)]).T
    for part, (weight, bias) in ((_GATE, expert.gate), (_UP, expert.up)):
        first = 0
        for block in blocks(weight):
            inside = (first <= chosen) & (chosen < first + len(block))
            weights[inside, part], first = block[chosen[inside] - first].half(), first + len(block)
        if bias is not None:
            biases[:, part] = bias[chosen]
    return weights.numpy().view(np.uint16), biases.numpy()


@kernel
def outliers_dominate(outliers: Outliers, layer: int, expert: int, gated: Floats) -> bool:
    squares, theirs = splat(0.0), np.float32(0)
    for index in range(0, len(gated), WIDTH):
        squares = fma(load(gated, index), load(gated, index), squares)
    for outlier, neuron in enumerate(outliers.neurons[layer]):
        if outliers.experts[layer, outlier] == expert:
            theirs += gated[neuron] * gated[neuron]
    return bool(theirs > _DOMINANT_SHARE * total(squares))


@kernel
def run_outliers(
    outliers: Outliers, layer: int, expert: int, activation: Activation, normed: Floats, gated: Floats, out: Floats
) -> None:
    """Take the expert's out of `gated`, and add what they make of `normed` to `out`."""
    for outlier, neuron in enumerate(outliers.neurons[layer]):
        if outliers.experts[layer, outlier] != expert:
            continue
        weights, biases = outliers.weights[layer, outlier], outliers.biases[layer, outlier]
        gates = ups = splat(0.0)
        for index in range(0, len(normed), WIDTH):
            gates = fma(load(normed, index), load(weights[_GATE], index), gates)
            ups = fma(load(normed, index), load(weights[_UP], index), ups)
        value = activate(activation, splat(total(gates) + biases[_GATE])) * splat(total(ups) + biases[_UP])
        for index in range(0, len(out), WIDTH):
            store(out, index, fma(value, load(weights[_DOWN], index), load(out, index)))
        gated[neuron] = 0


@inlined
def activate(activation: Activation, gate: Any) -> Any:
    """Of a vector."""
    slope = fma(splat(-activation.cubic) * gate, gate, splat(-activation.linear))
    return gate / (splat(1.0) + exp(slope * gate))
