"""The weights of each part of a model, as every device gets them. Families differ only in which parts they have.

Matrices may not be read yet. Everything else is float32, and a norm's gains include any offset.
`norm(x, gains)` is an RMS norm with the architecture's epsilon. Where gains are None, there is no norm.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch


class Linear(NamedTuple):
    weight: torch.Tensor  # [output, input]
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class AttentionTensors:
    """out(attend(rope(norm(query)), rope(norm(key)), norm(value)) * sigmoid(gate)), with a norm for each head."""

    query: Linear
    key: Linear | None  # None in a layer that reads another's KV, as is the value
    value: Linear | None
    out: Linear
    gate: Linear | None = None  # as large as the query
    query_norm: torch.Tensor | None = None  # [head size], as are the next two
    key_norm: torch.Tensor | None = None
    value_norm: torch.Tensor | None = None
    sinks: torch.Tensor | None = None  # [head]: one more score in each softmax, which has no value


@dataclass(frozen=True)
class DeltaTensors:
    """For each value head, with a state S of [key size, value size] that starts as zeros:

    q, k, v = silu(conv(qkv(x))), where q and k are divided by sqrt(their sum of squares + 1e-6)
    S *= exp(decay_rates * softplus(decay(x) + decay_biases))
    S += outer(k, (v - k @ S) * sigmoid(beta(x)))
    y = norm(q @ S / sqrt(key size)) * silu(gate(x))

    The mixer gives out(y) of all heads. The convolution sees zeros before a sequence's first token.
    """

    qkv: Linear  # `GatedDelta.channels` outputs
    gate: Linear  # value heads * value size outputs
    beta: Linear  # an output for each value head, as has the next
    decay: Linear
    conv: torch.Tensor  # [channel, token], where the last is a row's own
    decay_rates: torch.Tensor  # [value head], negative
    decay_biases: torch.Tensor  # [value head]
    norm: torch.Tensor  # [value size]
    out: Linear


class Expert(NamedTuple):
    """down(activation(gate(x), up(x)))"""

    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class RouterTensors:
    """The shares are a softmax of scores(norm(hidden)), times `scales`. A lone expert's is the sigmoid of its score."""

    norm: torch.Tensor  # in most families the branch's own
    scores: Linear  # an output for each expert
    scales: torch.Tensor | None = None  # [expert]


@dataclass(frozen=True)
class BranchTensors:
    """norm(sum(share * expert(norm(hidden, input_norm))), output_norm), over the experts that the router chooses."""

    input_norm: torch.Tensor
    experts: list[Expert]
    router: RouterTensors | None = None  # Without one, the only expert has a share of 1.
    output_norm: torch.Tensor | None = None


class LayerEmbeddings(NamedTuple):
    """table[token] * scale"""

    table: torch.Tensor  # [token, layer * size]. It has gigabytes, so a device goes through it only once.
    scale: float


@dataclass(frozen=True)
class LayerInputTensors:
    """hidden += norm(down(activation(gate(hidden), input)), update_norm), where no norm comes before the gate.

    The input is the token's own for this layer:
    norm(projection(embedded), projection_norm) + this layer's part of the token's `LayerEmbeddings`,
    where `embedded` is what `hidden` was before the first layer.
    """

    projection: Linear
    projection_scale: float  # on its output, before the norm
    projection_norm: torch.Tensor
    gate: Linear
    down: Linear
    update_norm: torch.Tensor


@dataclass(frozen=True)
class LayerTensors:
    mixer_norm: torch.Tensor
    mixer: AttentionTensors | DeltaTensors
    branches: list[BranchTensors]
    mixer_update_norm: torch.Tensor | None = None  # on what the mixer adds to the residual stream
    branches_update_norm: torch.Tensor | None = None  # on the sum of the branches
    layer_input: LayerInputTensors | None = None  # a third block, after the branches
    scale: float = 1.0  # of the whole residual stream, after all else


@dataclass(frozen=True)
class ModelTensors:
    embeddings: torch.Tensor
    layers: list[LayerTensors]
    final_norm: torch.Tensor  # with the scale of the logits
    head: torch.Tensor
    layer_embeddings: LayerEmbeddings | None = None  # if the layers have inputs of their own
