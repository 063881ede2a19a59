"""The one layer that every family is a case of. Transformers reads the config, so its defaults and spellings hold.

    hidden += attention(norm(hidden))
    hidden += sum(share * expert(norm(hidden)) for the experts that the router chooses)

An expert is down(activation(gate(x)) * up(x)). A dense model has one, which every token chooses with a share of 1.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.native.families import FAMILIES, Family, Sizes

_SLIDING = "sliding_attention"


@dataclass(frozen=True)
class Architecture:
    family: Family
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    experts: int
    active_experts: int  # for each token
    mlp_size: int  # of one expert
    renormalizes: bool  # whether the chosen experts' shares add up to 1, and not those of all
    norm_epsilon: float
    embedding_scale: float
    attention_scale: float
    logit_scale: float
    tied_embeddings: bool
    biased: frozenset[str]  # the projections that have a bias
    windows: tuple[int, ...]  # for each layer: how many positions a token sees, its own included
    rotations: tuple[int, ...]  # for each layer: which of `rope`
    rope: torch.Tensor  # [rotation, position, cos or sin, half of those elements of a head that turn]

    @property
    def max_context(self) -> int:
        return self.rope.shape[1]

    @classmethod
    def read(cls, checkpoint: Checkpoint, max_context: int) -> Self:
        shape = cls.of(checkpoint.text_config, max_context)
        return replace(shape, vocab_size=checkpoint.vocab_size or shape.vocab_size)

    @classmethod
    def of(cls, config: dict[str, Any], max_context: int) -> Self:
        """With `longrope`, every position turns as it does in a text of `max_context` tokens."""
        family = FAMILIES[config["model_type"]]
        settings = family.settings(config)
        sizes = Sizes.of(settings)
        layer_kinds = settings.get("layer_types") or [_SLIDING] * sizes.layers
        kinds, window = sorted(set(layer_kinds)), settings.get("sliding_window") or max_context
        # Only norms read the residual stream, and they ignore its scale but for their epsilon. So it is kept divided
        # by the factor of the updates, which then need none.
        update_scale = settings.get("residual_multiplier", 1.0)
        embedding_scale = sizes.hidden**0.5 if family.scales_embeddings else settings.get("embedding_multiplier", 1.0)
        return cls(
            family=family,
            vocab_size=settings["vocab_size"],
            hidden_size=sizes.hidden,
            layers=sizes.layers,
            heads=sizes.heads,
            kv_heads=sizes.kv_heads,
            head_size=sizes.head,
            experts=sizes.experts,
            active_experts=sizes.active_experts,
            mlp_size=sizes.mlp,
            renormalizes=bool(settings.get("norm_topk_prob", True)),
            norm_epsilon=settings["rms_norm_eps"] / update_scale**2,
            embedding_scale=embedding_scale / update_scale,
            attention_scale=settings.get(
                "attention_multiplier", settings.get("query_pre_attn_scalar", sizes.head) ** -0.5
            ),
            logit_scale=1 / settings.get("logits_scaling", 1.0),
            tied_embeddings=config["tie_word_embeddings"],
            biased=_biased_projections(family, settings),
            windows=tuple(window if kind == _SLIDING else max_context for kind in layer_kinds),
            rotations=tuple(map(kinds.index, layer_kinds)),
            rope=torch.stack([_rope_table(config, settings, kind, sizes.head, max_context) for kind in kinds]),
        )


def _biased_projections(family: Family, settings: dict[str, Any]) -> frozenset[str]:
    biased = {"q_proj", "k_proj", "v_proj"} if family.qkv_biases else set()
    if settings.get("attention_bias"):
        biased |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if settings.get("mlp_bias"):
        biased |= {"gate_proj", "up_proj", "down_proj"}
    return frozenset(biased)


def _rope_table(
    config: dict[str, Any], settings: dict[str, Any], layer_kind: str, head_size: int, length: int
) -> torch.Tensor:
    rope, which = settings.get("rope_parameters") or settings.get("rope_scaling") or {}, {}
    if layer_kind in rope:
        rope, which = rope[layer_kind], {"layer_type": layer_kind}
    elif layer_kind == _SLIDING and "rope_local_base_freq" in settings:
        rope = {"rope_theta": settings["rope_local_base_freq"]}
    rope = settings | rope  # Transformers 4, which TensorRT-LLM pins, keeps the base apart from the scaling.
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "default":
        turning = int(head_size * rope.get("partial_rotary_factor", 1))
        frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, turning, 2) / turning), 1.0
    else:
        frequencies, scale = _scaled_frequencies(config, kind, seq_len=length, **which)
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1) * scale


def _scaled_frequencies(config: dict[str, Any], kind: str, **options: Any) -> Any:
    """The frequencies, and the factor on cos and sin. Transformers takes seconds to import, and only this needs it."""
    from transformers import CONFIG_MAPPING
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parsed = CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    return ROPE_INIT_FUNCTIONS[kind](parsed, device=torch.device("cpu"), **options)
