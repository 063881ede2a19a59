"""A model's weights in floating point on their device, with the projections of one input joined. Gains are float32."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from triton_ssd.checkpoints.tensors.deferred import blocks
from triton_ssd.engines.native.tensors import LayerTensors, Linear, ModelTensors, Norms


class Layer(NamedTuple):
    attention_norms: Norms
    qkv: Linear
    head_norms: torch.Tensor | None  # [queries or keys, head size]
    attention_out: Linear
    mlp_norms: Norms
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    embeddings: torch.Tensor
    layers: list[Layer]
    final_norm: torch.Tensor
    head: torch.Tensor


def load_weights(tensors: ModelTensors, device: torch.device, dtype: torch.dtype) -> Weights:
    def load(*parts: torch.Tensor) -> torch.Tensor:
        joined, first = torch.empty(sum(map(len, parts)), *parts[0].shape[1:], dtype=dtype, device=device), 0
        for block in (block for part in parts for block in blocks(part)):
            joined[first : first + len(block)] = block
            first += len(block)
        return joined

    def gains(norms: Norms) -> Norms:
        return Norms(*(each.to(device) for each in norms))

    def join(*linears: Linear) -> Linear:
        biases = [torch.zeros(len(weight)) if bias is None else bias for weight, bias in linears]
        biased = any(linear.bias is not None for linear in linears)
        return Linear(load(*(linear.weight for linear in linears)), load(*biases) if biased else None)

    def load_layer(layer: LayerTensors) -> Layer:
        (mlp,) = layer.experts
        return Layer(
            attention_norms=gains(layer.attention_norms),
            qkv=join(layer.query, layer.key, layer.value),
            head_norms=torch.stack(layer.head_norms).to(device) if layer.head_norms else None,
            attention_out=join(layer.attention_out),
            mlp_norms=gains(layer.mlp_norms),
            gate_up=join(mlp.gate, mlp.up),
            down=join(mlp.down),
        )

    embeddings = load(tensors.embeddings)
    head = embeddings if tensors.head is tensors.embeddings else load(tensors.head)
    return Weights(embeddings, list(map(load_layer, tensors.layers)), tensors.final_norm.to(device), head)
