"""The shape of a Llama-family model. Transformers reads the config, so its defaults and old spellings hold."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from triton_ssd.checkpoints.folder import Checkpoint


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    tied_embeddings: bool
    biased: frozenset[str]  # the projections that have a bias
    head_norms: bool
    windows: tuple[int, ...]  # for each layer: how many positions a token sees, its own included
    rope: torch.Tensor  # [position, cos or sin, head_size / 2]

    @property
    def max_context(self) -> int:
        return len(self.rope)

    @classmethod
    def read(cls, checkpoint: Checkpoint, max_context: int) -> Self:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        return replace(cls.of(config, max_context), vocab_size=checkpoint.vocab_size or config.vocab_size)

    @classmethod
    def of(cls, config: Any, max_context: int) -> Self:
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=head_size,
            norm_epsilon=config.rms_norm_eps,
            tied_embeddings=config.tie_word_embeddings,
            biased=_biased_projections(config),
            head_norms=config.model_type == "qwen3",
            windows=_windows(config, max_context),
            rope=_rope_table(config, head_size, max_context),
        )


def _biased_projections(config: Any) -> frozenset[str]:
    biased = {"q_proj", "k_proj", "v_proj"} if config.model_type == "qwen2" else set()
    if getattr(config, "attention_bias", False):
        biased |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if getattr(config, "mlp_bias", False):
        biased |= {"gate_proj", "up_proj", "down_proj"}
    return frozenset(biased)


def _windows(config: Any, max_context: int) -> tuple[int, ...]:
    window = getattr(config, "sliding_window", None) or max_context
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else max_context for kind in kinds)


def _rope_table(config: Any, head_size: int, max_context: int) -> torch.Tensor:
    # Transformers 4, which TensorRT-LLM pins, keeps the base apart from the scaling.
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        frequencies, scale = 1.0 / (rope.get("rope_theta") or config.rope_theta) ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, torch.device("cpu"))
    angles = torch.outer(torch.arange(max_context, dtype=torch.float32), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1) * scale
