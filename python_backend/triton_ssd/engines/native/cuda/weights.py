"""A model's weights in floating point on their device, with the projections of one input joined."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from triton_ssd.engines.native.tensors import LayerTensors, Linear, ModelTensors


class Layer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: Linear
    head_norms: torch.Tensor | None  # [queries or keys, head size]
    attention_out: Linear
    mlp_norm: torch.Tensor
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
        return torch.cat([part.to(device, dtype) for part in parts])  # a copy, so the files can be unmapped

    def join(*linears: Linear) -> Linear:
        biases = [torch.zeros(len(weight)) if bias is None else bias for weight, bias in linears]
        biased = any(linear.bias is not None for linear in linears)
        return Linear(load(*(linear.weight for linear in linears)), load(*biases) if biased else None)

    def load_layer(layer: LayerTensors) -> Layer:
        return Layer(
            attention_norm=load(layer.attention_norm),
            qkv=join(layer.query, layer.key, layer.value),
            head_norms=load(*layer.head_norms).view(2, -1) if layer.head_norms else None,
            attention_out=join(layer.attention_out),
            mlp_norm=load(layer.mlp_norm),
            gate_up=join(layer.gate, layer.up),
            down=join(layer.down),
        )

    embeddings = load(tensors.embeddings)
    head = embeddings if tensors.head is tensors.embeddings else load(tensors.head)
    return Weights(embeddings, list(map(load_layer, tensors.layers)), load(tensors.final_norm), head)
