"""Packs a checkpoint as it is read. That is about as fast as reading it, so nothing is kept on disk."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from triton_ssd.checkpoints.tensors.deferred import blocks
from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cpu.experts import Router
from triton_ssd.engines.native.cpu.formats import FLOATS, INPUT_MULTIPLE, Format
from triton_ssd.engines.native.cpu.forward import Weights
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats
from triton_ssd.engines.native.cpu.matrix import Matrix, new_matrix, pack, units
from triton_ssd.engines.native.cpu.memory import round_up, zeros
from triton_ssd.engines.native.cpu.outliers import new_outliers
from triton_ssd.engines.native.cpu.quantize import quantize_weights
from triton_ssd.engines.native.tensors import LayerTensors, Linear, ModelTensors

logger = logging.getLogger(__name__)

_CHUNK_OUTPUTS = 64  # small enough to stay in a core's cache through all steps


class _Part(NamedTuple):
    """A projection, and the output of a matrix's layer at which it starts."""

    linear: Linear
    matrix: Matrix
    layer: int
    first: int


class Loader:
    """The matrices exist at once, for their types to be known. They take no memory until `fill`."""

    def __init__(self, instructions: InstructionSet, shape: Architecture, tensors: ModelTensors, dtype: Dtype) -> None:
        self._instructions, self._parts = instructions, list[_Part]()
        format, layers = Format[dtype.name], tensors.layers
        norms = [each for layer in layers for each in (layer.attention_norms, layer.mlp_norms)]
        experts = [expert for layer in layers for expert in layer.experts]
        self.weights = Weights(
            norms=as_floats(torch.stack([*(each.input for each in norms), tensors.final_norm])),
            update_norms=as_floats(torch.stack([each.update for each in norms[:1] + norms])),  # The first sees zeros.
            epsilon=shape.norm_epsilon,
            # The head keeps 8 bits, since its errors would reach the logits directly.
            head=self._matrix(Format.INT8 if format == Format.INT4 else format, [[Linear(tensors.head, None)]]),
            qkv=self._matrix(format, [[layer.query, layer.key, layer.value] for layer in layers]),
            attention_out=self._matrix(format, [[layer.attention_out] for layer in layers]),
            router=_router(shape, layers),
            gate_up=self._matrix(format, [[expert.gate, expert.up] for expert in experts], multiple=INPUT_MULTIPLE),
            activation=shape.family.activation,
            down=self._matrix(format, [[expert.down] for expert in experts]),
            outliers=new_outliers(len(layers), 0, shape.hidden_size),
        )
        if format in FLOATS and tensors.head is tensors.embeddings:
            self.embeddings = self.weights.head
        else:
            floats = format if format in FLOATS else Format.FLOAT16
            self.embeddings = self._matrix(floats, [[Linear(tensors.embeddings, None)]])

    def fill(self, threads: int) -> None:
        count = len(self._parts)
        with ThreadPoolExecutor(threads) as pool:
            for done, _ in enumerate(pool.map(self._fill, self._parts), start=1):
                if done * 10 // count > (done - 1) * 10 // count:
                    logger.info("packing the weights: %d%%", done * 10 // count * 10)

    def _matrix(self, format: Format, layers: Sequence[Sequence[Linear]], multiple: int = 1) -> Matrix:
        """Each layer's projections side by side, each from a multiple of so many outputs."""
        format = _as_stored(format, {linear.weight.dtype for layer in layers for linear in layer})
        firsts = np.cumsum([0, *(round_up(len(linear.weight), multiple) for linear in layers[0])]).tolist()
        matrix = new_matrix(self._instructions, format, len(layers), firsts[-1], layers[0][0].weight.shape[1])
        for index, layer in enumerate(layers):
            self._parts += [_Part(linear, matrix, index, first) for linear, first in zip(layer, firsts, strict=False)]
        return matrix

    def _fill(self, part: _Part) -> None:
        (weight, bias), matrix, layer, first = part
        if bias is not None:
            matrix.biases[layer, first : first + len(bias)] = as_floats(bias)
        format, inputs, packed = Format(matrix.format), weight.shape[1], units(matrix)[layer]
        padded = torch.empty(_CHUNK_OUTPUTS, matrix.inputs, dtype=FLOATS.get(format, torch.float32))
        for chunk in (chunk for block in blocks(weight) for chunk in block.split(_CHUNK_OUTPUTS)):
            values, outputs = padded[: len(chunk)], (layer, slice(first, first + len(chunk)))
            values[:, :inputs], values[:, inputs:] = chunk, 0
            if format in FLOATS:
                words, matrix.scales[outputs] = values.view(torch.int32).numpy(), 1
            else:
                words = np.empty((len(chunk), matrix.weights.shape[2]), np.int32)
                scales, offsets = matrix.scales[outputs], matrix.offsets[outputs]
                quantize_weights(self._instructions, matrix.format, values.numpy(), words, scales, offsets)
            pack(words.view(packed.dtype), packed, first)
            first += len(chunk)


def _router(shape: Architecture, layers: Sequence[LayerTensors]) -> Router:
    weights = zeros((shape.layers, shape.experts, round_up(shape.hidden_size, INPUT_MULTIPLE)), np.float32)
    for own, layer in zip(weights, layers, strict=True):
        own[:, : shape.hidden_size] = as_floats(layer.router)
    return Router(weights, shape.renormalizes)


def as_floats(tensor: torch.Tensor) -> Floats:
    return tensor.float().numpy()


def _as_stored(format: Format, stored: set[torch.dtype]) -> Format:
    """Floats of 16 bits stay as they are. Widening them, or rounding them again, could only cost."""
    kept = (own for own in (Format.BFLOAT16, Format.FLOAT16) if stored == {FLOATS[own]})
    return next(kept, format) if format in FLOATS else format
