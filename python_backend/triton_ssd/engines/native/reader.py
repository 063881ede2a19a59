"""A checkpoint's tensors under the decoder's names: checked against the architecture, and not yet read."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from triton_ssd.checkpoints.folder import DOWNLOAD_AGAIN, Checkpoint, unaccounted
from triton_ssd.checkpoints.tensors.deferred import blocks
from triton_ssd.checkpoints.tensors.lora import merge_adapter
from triton_ssd.checkpoints.tensors.reading import stored_tensors
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.errors import StartupError

_EMBEDDINGS, _HEAD = "embed_tokens.weight", "lm_head.weight"
_NESTING = re.compile(r"^((language_)?model\.)+")
# A tower for images; rotary frequencies, which follow from the config; and scales for a KV store of 8 bits.
_UNUSED = re.compile(r"^(vision_tower|multi_modal_projector)\.|rotary_emb\.inv_freq$|\.(kv|[qkv])_(scale|zero_point)$")
# Families, and releases of Transformers, have their own names for the parts of a mixture.
_SYNONYMS = {
    ".block_sparse_moe.": ".mlp.",
    ".mlp.gate.": ".mlp.router.",
    ".router.layer.": ".router.",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
    ".input_linear.weight": ".experts.gate_up_proj",
    ".output_linear.weight": ".experts.down_proj",
}


class Linear(NamedTuple):
    weight: torch.Tensor  # [output, input]
    bias: torch.Tensor | None


class Expert(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear


class Norms(NamedTuple):
    """The gains around a block, in float32."""

    input: torch.Tensor
    update: torch.Tensor  # empty if the family has no such norm


@dataclass(frozen=True)
class LayerTensors:
    attention_norms: Norms
    query: Linear
    key: Linear
    value: Linear
    head_norms: tuple[torch.Tensor, ...]  # for queries and for keys, or none
    attention_out: Linear
    mlp_norms: Norms
    router: torch.Tensor  # [expert, hidden]
    experts: list[Expert]


@dataclass(frozen=True)
class ModelTensors:
    embeddings: torch.Tensor
    layers: list[LayerTensors]
    final_norm: torch.Tensor  # with the scale of the logits
    head: torch.Tensor


def read_tensors(checkpoint: Checkpoint, shape: Architecture) -> ModelTensors:
    stored, changes = _with_head(stored_tensors(checkpoint), shape), {}
    if checkpoint.adapter and {_EMBEDDINGS, _HEAD} <= stored.keys():
        changes = merge_adapter(checkpoint.adapter, stored, _EMBEDDINGS, _HEAD)
    return _Reader(checkpoint.name, stored | changes, shape, added=changes.keys() - stored.keys()).model()


def arrange_tensors(model: str, stored: Mapping[str, torch.Tensor], shape: Architecture) -> ModelTensors:
    """`stored` has the names that Transformers gives them."""
    return _Reader(model, _with_head(stored, shape), shape).model()


def _with_head(stored: Mapping[str, torch.Tensor], shape: Architecture) -> dict[str, torch.Tensor]:
    """A tied pair may be stored under either name. If both are stored and differ, it is not tied after all."""
    named = ((_NESTING.sub("", name), tensor) for name, tensor in stored.items())
    tensors = {name: tensor for name, tensor in named if not _UNUSED.search(name)}
    pair = [tensors[name] for name in (_EMBEDDINGS, _HEAD) if name in tensors]
    if shape.tied_embeddings and pair and (len(pair) == 1 or _are_equal(*pair)):
        tensors[_EMBEDDINGS] = tensors[_HEAD] = pair[0]
    return tensors


def _are_equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.shape == right.shape and all(map(torch.equal, blocks(left), blocks(right)))


def _usual_name(name: str) -> str:
    for other, usual in _SYNONYMS.items():
        name = name.replace(other, usual)
    return name


class _Reader:
    def __init__(
        self, model: str, tensors: dict[str, torch.Tensor], shape: Architecture, added: Container[str] = ()
    ) -> None:
        self._model, self._shape = model, shape
        self._unread = {_usual_name(name): tensor for name, tensor in tensors.items()}
        self._added = added  # biases that only an adapter has

    def model(self) -> ModelTensors:
        shape = self._shape
        tensors = ModelTensors(
            embeddings=self._take(_EMBEDDINGS, shape.vocab_size, shape.hidden_size),
            layers=[self._layer(f"layers.{index}") for index in range(shape.layers)],
            final_norm=self._gains("norm", shape.hidden_size) * shape.logit_scale,
            head=self._take(_HEAD, shape.vocab_size, shape.hidden_size),
        )
        if self._unread:
            raise unaccounted(self._model, next(iter(self._unread)))
        return tensors

    def _layer(self, prefix: str) -> LayerTensors:
        shape, hidden, attention = self._shape, self._shape.hidden_size, f"{prefix}.self_attn"
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        query, key, value = self._joined(attention, "qkv_proj", q_proj=queries, k_proj=keys, v_proj=keys)
        head_norms = ("q_norm", "k_norm") if shape.family.head_norms else ()
        attention_norms, mlp_norms = self._norms(prefix)
        router, experts = self._mixture(f"{prefix}.mlp")
        return LayerTensors(
            attention_norms=attention_norms,
            query=query,
            key=key,
            value=value,
            head_norms=tuple(self._gains(f"{attention}.{norm}", shape.head_size) for norm in head_norms),
            attention_out=self._linear(attention, "o_proj", hidden, queries),
            mlp_norms=mlp_norms,
            router=router,
            experts=experts,
        )

    def _norms(self, prefix: str) -> tuple[Norms, Norms]:
        """Of attention and of the MLP."""

        def gains(name: str) -> torch.Tensor:
            return self._gains(f"{prefix}.{name}_layernorm", self._shape.hidden_size)

        if not self._shape.family.update_norms:
            return Norms(gains("input"), torch.empty(0)), Norms(gains("post_attention"), torch.empty(0))
        return Norms(gains("input"), gains("post_attention")), Norms(
            gains("pre_feedforward"), gains("post_feedforward")
        )

    def _mixture(self, prefix: str) -> tuple[torch.Tensor, list[Expert]]:
        count, hidden, size = self._shape.experts, self._shape.hidden_size, self._shape.mlp_size
        if not self._shape.family.reads("num_experts_per_tok"):
            return torch.zeros(1, hidden), [self._expert(prefix)]
        for name, sizes in (("gate_up_proj", (2 * size, hidden)), ("down_proj", (hidden, size))):
            if f"{prefix}.experts.{name}" in self._unread:  # of all experts in one tensor
                stack = self._take(f"{prefix}.experts.{name}", count, *sizes)
                self._unread |= {f"{prefix}.experts.{index}.{name}.weight": stack[index] for index in range(count)}
        router = self._take(f"{prefix}.router.weight", count, hidden)
        return router, [self._expert(f"{prefix}.experts.{index}") for index in range(count)]

    def _expert(self, prefix: str) -> Expert:
        size = self._shape.mlp_size
        gate, up = self._joined(prefix, "gate_up_proj", gate_proj=size, up_proj=size)
        return Expert(gate, up, self._linear(prefix, "down_proj", self._shape.hidden_size, size))

    def _joined(self, prefix: str, joint_name: str, **outputs: int) -> list[Linear]:
        """Projections of the hidden state, which are stored each by itself or one after the other in one tensor."""
        hidden = self._shape.hidden_size
        if f"{prefix}.{joint_name}.weight" not in self._unread:
            return [self._linear(prefix, name, size, hidden) for name, size in outputs.items()]
        weight, bias = self._linear(prefix, joint_name, sum(outputs.values()), hidden)
        parts = (
            slice(end - size, end) for size, end in zip(outputs.values(), accumulate(outputs.values()), strict=True)
        )
        return [Linear(weight[rows], None if bias is None else bias[rows]) for rows in parts]

    def _linear(self, prefix: str, name: str, outputs: int, inputs: int) -> Linear:
        biased = name in self._shape.biased or f"{prefix}.{name}.bias" in self._added
        if not biased and (spare := self._unread.get(f"{prefix}.{name}.bias")) is not None and not spare.any():
            del self._unread[f"{prefix}.{name}.bias"]  # AutoGPTQ gave every projection one, of zeros.
        bias = self._take(f"{prefix}.{name}.bias", outputs) if biased else None
        return Linear(self._take(f"{prefix}.{name}.weight", outputs, inputs), bias)

    def _gains(self, norm: str, size: int) -> torch.Tensor:
        return self._take(f"{norm}.weight", size).float() + self._shape.family.gain_offset

    def _take(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self._unread.pop(name, None)
        if tensor is None or tensor.shape != shape:
            found = "none" if tensor is None else list(tensor.shape)
            cause = f"{self._model} needs a tensor {name} of shape {list(shape)}, but has {found}."
            raise StartupError(cause, DOWNLOAD_AGAIN)
        return tensor
