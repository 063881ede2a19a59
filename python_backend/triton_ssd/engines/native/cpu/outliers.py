"""Runs a quantized MLP's few loudest neurons in floating point, for the rows in which they drown out the rest.

At an attention sink, such as a sequence's first token, a few neurons of an early layer write huge values to the
residual stream, and a few of the last layers take them out again. What is left decides the logits, and is hardly
larger than the error that 8 bits put on those values. Every sink uses the same neurons, so they are found at the start.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from triton_ssd.checkpoints.tensors.deferred import blocks, chosen_rows
from triton_ssd.engines.native.cpu.features import round_up
from triton_ssd.engines.native.cpu.formats import INPUT_MULTIPLE
from triton_ssd.engines.native.cpu.jit import Floats, Halves, Ints, kernel
from triton_ssd.engines.native.cpu.memory import zeros
from triton_ssd.engines.native.cpu.rowwise import activate, dot
from triton_ssd.engines.native.cpu.vectors import WIDTH, fma, load, splat, store, total
from triton_ssd.engines.native.layers import Activation
from triton_ssd.engines.native.tensors import Expert

_NEURONS = 64  # in each branch. With 32, SmolLM2-360M's KL divergence after one token is three times as large.
_DOMINANT_SHARE = 0.8  # of a row's sum of squares

_GATE, _UP, _DOWN = range(3)


class Outliers(NamedTuple):
    experts: Ints  # [outlier]: -1 until they are found
    neurons: Ints  # [outlier]
    weights: Halves  # [outlier, _GATE, _UP or _DOWN, padded hidden]
    biases: Floats  # [outlier, _GATE or _UP]


class Record(NamedTuple):
    """What a branch computed in a pass. It has no rows if nobody wants to know."""

    experts: Ints  # [row, choice]
    neurons: Floats  # [row, choice, padded neuron]


def new_outliers(neurons: int, hidden: int) -> Outliers:
    count = min(_NEURONS, neurons)
    return Outliers(
        np.full(count, -1, np.int32),
        np.zeros(count, np.int32),
        zeros((count, 3, round_up(hidden, INPUT_MULTIPLE)), np.uint16),
        np.zeros((count, 2), np.float32),
    )


def find_outliers(experts: Sequence[Expert], sinks: Record, out: Outliers) -> None:
    hidden, size = experts[0].down.weight.shape
    loudness = np.zeros((len(experts), size))
    for chosen, neurons in zip(*sinks, strict=True):
        loudness[chosen] += np.nan_to_num(np.square(neurons[:, :size], dtype=np.float64))
    loudest = np.argsort(-loudness, axis=None, kind="stable")[: len(out.neurons)]
    out.experts[:], out.neurons[:] = np.divmod(loudest, size)
    for expert in np.unique(out.experts):
        own = out.experts == expert
        out.weights[own, :, :hidden], out.biases[own] = _read_neurons(experts[expert], out.neurons[own])


def _read_neurons(expert: Expert, neurons: Ints) -> tuple[Halves, Floats]:
    chosen, biases = torch.from_numpy(neurons).long(), torch.zeros(len(neurons), 2)
    weights = torch.empty(len(neurons), 3, len(expert.down.weight), dtype=torch.float16)
    weights[:, _DOWN] = torch.cat([block[:, chosen] for block in blocks(expert.down.weight)]).T
    for part, (weight, bias) in ((_GATE, expert.gate), (_UP, expert.up)):
        weights[:, part] = chosen_rows(weight, chosen)
        if bias is not None:
            biases[:, part] = bias[chosen]
    return weights.numpy().view(np.uint16), biases.numpy()


@kernel
def outliers_dominate(outliers: Outliers, expert: int, neurons: Floats) -> bool:
    theirs = np.float32(0)
    for outlier in range(len(outliers.neurons)):
        if outliers.experts[outlier] == expert:
            value = neurons[outliers.neurons[outlier]]
            theirs += value * value
    return bool(theirs > _DOMINANT_SHARE * dot(neurons, neurons, len(neurons)))


@kernel
def run_outliers(
    outliers: Outliers, expert: int, activation: Activation, normed: Floats, neurons: Floats, out: Floats
) -> None:
    """Take the expert's outliers out of `neurons`, and add what they make of `normed` to `out`."""
    for outlier in range(len(outliers.neurons)):
        if outliers.experts[outlier] != expert:
            continue
        weights, biases = outliers.weights[outlier], outliers.biases[outlier]
        gates = ups = splat(0.0)
        for index in range(0, len(normed), WIDTH):
            gates = fma(load(normed, index), load(weights[_GATE], index), gates)
            ups = fma(load(normed, index), load(weights[_UP], index), ups)
        value = activate(activation, splat(total(gates) + biases[_GATE]), splat(total(ups) + biases[_UP]))
        for index in range(0, len(out), WIDTH):
            store(out, index, fma(value, load(weights[_DOWN], index), load(out, index)))
        neurons[outliers.neurons[outlier]] = 0
