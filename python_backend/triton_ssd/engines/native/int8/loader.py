"""Quantizes a checkpoint as it is read. That is about as fast as reading it, so nothing is kept on disk."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.int8.forward import Weights
from triton_ssd.engines.native.int8.instructions import InstructionSet
from triton_ssd.engines.native.int8.jit import Floats
from triton_ssd.engines.native.int8.matrix import Matrix, new_matrix, pack
from triton_ssd.engines.native.int8.memory import round_up, zeros
from triton_ssd.engines.native.int8.outliers import new_outliers
from triton_ssd.engines.native.int8.quantize import INPUT_MULTIPLE, quantize_weights
from triton_ssd.engines.native.tensors import Linear, ModelTensors

logger = logging.getLogger(__name__)

_CHUNK_OUTPUTS = 64  # small enough to stay in a core's cache through all steps


class _Part(NamedTuple):
    """A projection, and the output of a matrix's layer at which it starts."""

    linear: Linear
    matrix: Matrix
    layer: int
    first: int = 0


def new_weights(instructions: InstructionSet, shape: Architecture) -> Weights:
    layers, hidden = shape.layers, shape.hidden_size
    return Weights(
        embeddings=zeros((shape.vocab_size, round_up(hidden, INPUT_MULTIPLE)), np.uint16),
        norms=zeros((2 * layers + 1, hidden), np.float32),
        qkv=new_matrix(instructions, layers, (shape.heads + 2 * shape.kv_heads) * shape.head_size, hidden),
        attention_out=new_matrix(instructions, layers, hidden, shape.heads * shape.head_size),
        gate_up=new_matrix(instructions, layers, 2 * round_up(shape.mlp_size, INPUT_MULTIPLE), hidden),
        down=new_matrix(instructions, layers, hidden, shape.mlp_size),
        head=new_matrix(instructions, 1, shape.vocab_size, hidden),
        outliers=new_outliers(layers, 0, hidden),
    )


def fill_weights(instructions: InstructionSet, weights: Weights, tensors: ModelTensors, threads: int) -> None:
    norms = [norm for layer in tensors.layers for norm in (layer.attention_norm, layer.mlp_norm)]
    weights.norms[:] = as_floats(torch.stack([*norms, tensors.final_norm]))
    torch.from_numpy(weights.embeddings.view(np.float16))[:, : len(tensors.final_norm)] = tensors.embeddings
    parts = list(_parts(weights, tensors))
    with ThreadPoolExecutor(threads) as pool:
        for done, _ in enumerate(pool.map(lambda part: _fill_part(instructions, part), parts), start=1):
            if done * 10 // len(parts) > (done - 1) * 10 // len(parts):
                logger.info("quantizing the weights to int8: %d%%", done * 10 // len(parts) * 10)


def as_floats(tensor: torch.Tensor) -> Floats:
    return tensor.float().numpy()


def _parts(weights: Weights, tensors: ModelTensors) -> Iterator[_Part]:
    yield _Part(Linear(tensors.head, None), weights.head, 0)
    for index, layer in enumerate(tensors.layers):
        queries, keys = len(layer.query.weight), len(layer.key.weight)
        yield _Part(layer.query, weights.qkv, index)
        yield _Part(layer.key, weights.qkv, index, first=queries)
        yield _Part(layer.value, weights.qkv, index, first=queries + keys)
        yield _Part(layer.attention_out, weights.attention_out, index)
        yield _Part(layer.gate, weights.gate_up, index)
        yield _Part(layer.up, weights.gate_up, index, first=weights.gate_up.scales.shape[1] // 2)
        yield _Part(layer.down, weights.down, index)


def _fill_part(instructions: InstructionSet, part: _Part) -> None:
    (weight, bias), matrix, layer, first = part
    if bias is not None:
        matrix.biases[layer, first : first + len(bias)] = as_floats(bias)
    inputs = weight.shape[1]
    floats = np.empty((_CHUNK_OUTPUTS, round_up(inputs, INPUT_MULTIPLE)), np.float32)
    quantized = np.empty(floats.shape, np.int8)
    for chunk in weight.split(_CHUNK_OUTPUTS):
        outputs = len(chunk)
        torch.from_numpy(floats)[:outputs, :inputs] = chunk
        floats[:, inputs:] = 0
        quantize_weights(instructions, floats[:outputs], quantized[:outputs], matrix.scales[layer, first:])
        pack(instructions, quantized[:outputs], matrix, layer, first)
        first += outputs
