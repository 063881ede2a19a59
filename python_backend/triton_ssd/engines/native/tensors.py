"""A checkpoint's tensors under the decoder's names: mapped from their files, checked, and not yet read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.errors import StartupError

_REMEDY = "Download or copy the model again."


class Linear(NamedTuple):
    weight: torch.Tensor  # [output, input]
    bias: torch.Tensor | None


@dataclass(frozen=True)
class LayerTensors:
    attention_norm: torch.Tensor
    query: Linear
    key: Linear
    value: Linear
    head_norms: tuple[torch.Tensor, ...]  # for queries and for keys, or none
    attention_out: Linear
    mlp_norm: torch.Tensor
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class ModelTensors:
    embeddings: torch.Tensor
    layers: list[LayerTensors]
    final_norm: torch.Tensor
    head: torch.Tensor


def read_tensors(checkpoint: Checkpoint, shape: Architecture) -> ModelTensors:
    stored: dict[str, torch.Tensor] = {}
    for file in checkpoint.weight_files:
        try:
            stored |= load_file(file)
        except SafetensorError as error:
            raise StartupError(f"{file} is damaged: {error}", _REMEDY) from error
    return arrange_tensors(checkpoint.name, stored, shape)


def arrange_tensors(model: str, stored: Mapping[str, torch.Tensor], shape: Architecture) -> ModelTensors:
    """`stored` has the names that Transformers gives them."""
    reader = _Reader(model, stored, shape)
    embeddings = reader.take("embed_tokens.weight", shape.vocab_size, shape.hidden_size)
    tied = shape.tied_embeddings and "lm_head.weight" not in reader.unread
    tensors = ModelTensors(
        embeddings=embeddings,
        layers=[reader.layer(f"layers.{index}") for index in range(shape.layers)],
        final_norm=reader.take("norm.weight", shape.hidden_size),
        head=embeddings if tied else reader.take("lm_head.weight", shape.vocab_size, shape.hidden_size),
    )
    # Old checkpoints store the rotary frequencies, which follow from the config.
    if unused := [name for name in reader.unread if not name.endswith("rotary_emb.inv_freq")]:
        raise StartupError(
            f"{model} has a tensor that its config.json does not account for: {unused[0]}.",
            "Mend the config, or use the transformers engine, which skips such tensors.",
        )
    return tensors


class _Reader:
    def __init__(self, model: str, stored: Mapping[str, torch.Tensor], shape: Architecture) -> None:
        self._name, self._shape = model, shape
        self.unread = {name.removeprefix("model."): tensor for name, tensor in stored.items()}

    def take(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self.unread.pop(name, None)
        if tensor is None or tensor.shape != shape:
            found = "none" if tensor is None else list(tensor.shape)
            raise StartupError(f"{self._name} needs a tensor {name} of shape {list(shape)}, but has {found}.", _REMEDY)
        return tensor

    def layer(self, prefix: str) -> LayerTensors:
        shape, hidden = self._shape, self._shape.hidden_size
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        norms = ("q_norm", "k_norm") if shape.head_norms else ()
        return LayerTensors(
            attention_norm=self.take(f"{prefix}.input_layernorm.weight", hidden),
            query=self._linear(f"{prefix}.self_attn", "q_proj", queries, hidden),
            key=self._linear(f"{prefix}.self_attn", "k_proj", keys, hidden),
            value=self._linear(f"{prefix}.self_attn", "v_proj", keys, hidden),
            head_norms=tuple(self.take(f"{prefix}.self_attn.{norm}.weight", shape.head_size) for norm in norms),
            attention_out=self._linear(f"{prefix}.self_attn", "o_proj", hidden, queries),
            mlp_norm=self.take(f"{prefix}.post_attention_layernorm.weight", hidden),
            gate=self._linear(f"{prefix}.mlp", "gate_proj", shape.mlp_size, hidden),
            up=self._linear(f"{prefix}.mlp", "up_proj", shape.mlp_size, hidden),
            down=self._linear(f"{prefix}.mlp", "down_proj", hidden, shape.mlp_size),
        )

    def _linear(self, prefix: str, name: str, outputs: int, inputs: int) -> Linear:
        bias = self.take(f"{prefix}.{name}.bias", outputs) if name in self._shape.biased else None
        return Linear(self.take(f"{prefix}.{name}.weight", outputs, inputs), bias)
