"""A checkpoint's tensors under the decoder's names: mapped from their files, checked, and not yet read."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from triton_ssd.checkpoints.folder import Checkpoint, unaccounted
from triton_ssd.engines.lora import merge_adapter
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.errors import StartupError

_REMEDY = "Download or copy the model again."
_EMBEDDINGS, _HEAD = "embed_tokens.weight", "lm_head.weight"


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


def map_tensors(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """As the base stores them."""
    stored: dict[str, torch.Tensor] = {}
    for file in checkpoint.base_weight_files:
        try:
            stored |= load_file(file)
        except SafetensorError as error:
            raise StartupError(f"{file} is damaged: {error}", _REMEDY) from error
    return stored


def read_tensors(checkpoint: Checkpoint, shape: Architecture) -> ModelTensors:
    stored, changes = _with_head(map_tensors(checkpoint), shape), {}
    if checkpoint.adapter and {_EMBEDDINGS, _HEAD} <= stored.keys():
        changes = merge_adapter(checkpoint.adapter, stored, _EMBEDDINGS, _HEAD)
    return _arrange(_Reader(checkpoint.name, stored | changes, shape, added=changes.keys() - stored.keys()), shape)


def arrange_tensors(model: str, stored: Mapping[str, torch.Tensor], shape: Architecture) -> ModelTensors:
    """`stored` has the names that Transformers gives them."""
    return _arrange(_Reader(model, _with_head(stored, shape), shape), shape)


def _with_head(stored: Mapping[str, torch.Tensor], shape: Architecture) -> dict[str, torch.Tensor]:
    """A tied pair may be stored under either name. If both are stored and differ, it is not tied after all."""
    tensors = {name.removeprefix("model."): tensor for name, tensor in stored.items()}
    pair = [tensors[name] for name in (_EMBEDDINGS, _HEAD) if name in tensors]
    if shape.tied_embeddings and pair and (len(pair) == 1 or torch.equal(*pair)):
        tensors[_EMBEDDINGS] = tensors[_HEAD] = pair[0]
    return tensors


def _arrange(reader: "_Reader", shape: Architecture) -> ModelTensors:
    tensors = ModelTensors(
        embeddings=reader.take(_EMBEDDINGS, shape.vocab_size, shape.hidden_size),
        layers=[reader.layer(f"layers.{index}") for index in range(shape.layers)],
        final_norm=reader.take("norm.weight", shape.hidden_size),
        head=reader.take(_HEAD, shape.vocab_size, shape.hidden_size),
    )
    # Old checkpoints store the rotary frequencies, which follow from the config.
    if unused := [name for name in reader.unread if not name.endswith("rotary_emb.inv_freq")]:
        raise unaccounted(reader.name, unused[0])
    return tensors


class _Reader:
    def __init__(
        self, model: str, tensors: dict[str, torch.Tensor], shape: Architecture, added: Container[str] = ()
    ) -> None:
        self.name, self.unread, self._shape = model, tensors, shape
        self._added = added  # biases that only an adapter has

    def take(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self.unread.pop(name, None)
        if tensor is None or tensor.shape != shape:
            found = "none" if tensor is None else list(tensor.shape)
            raise StartupError(f"{self.name} needs a tensor {name} of shape {list(shape)}, but has {found}.", _REMEDY)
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
        biased = name in self._shape.biased or f"{prefix}.{name}.bias" in self._added
        bias = self.take(f"{prefix}.{name}.bias", outputs) if biased else None
        return Linear(self.take(f"{prefix}.{name}.weight", outputs, inputs), bias)
