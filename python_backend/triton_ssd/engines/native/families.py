"""The families of models that the native engine runs, as data. All share one layer, which `Architecture` describes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class Activation(NamedTuple):
    """x * sigmoid(linear * x + cubic * x ** 3)"""

    linear: float
    cubic: float


SILU = Activation(1.0, 0.0)
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))

_SHARED_KEYS = {
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
}


@dataclass(frozen=True)
class Family:
    """What its class in Transformers does, beside what Llama's does."""

    keys: tuple[str, ...] = ()  # of the config, which that class reads and the engine implements
    qkv_biases: bool = False
    head_norms: bool = False  # on each query and key
    update_norms: bool = False  # on what attention and the MLP add to the residual stream
    gain_offset: float = 0.0  # what a norm adds to its stored gains
    scales_embeddings: bool = False  # by the root of their size
    activation: Activation = SILU

    def reads(self, key: str) -> bool:
        return key in _SHARED_KEYS or key in self.keys

    def settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """A key of another family means nothing to this one, and `null` means the default."""
        return {key: value for key, value in config.items() if self.reads(key) and value is not None}


_QWEN_WINDOWS = "sliding_window", "use_sliding_window", "max_window_layers", "layer_types"
_MULTIPLIERS = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"
_EXPERTS = "num_local_experts", "num_experts_per_tok"
_QWEN_EXPERTS = "num_experts", "moe_intermediate_size", "norm_topk_prob"
_GEMMA_KEYS = "attention_bias", "query_pre_attn_scalar", "sliding_window", "layer_types", "rope_local_base_freq"

# By the `model_type` of the part that writes text.
FAMILIES = {
    "llama": Family(("attention_bias", "mlp_bias")),
    "mistral": Family(("sliding_window",)),
    "mixtral": Family(("sliding_window", *_EXPERTS)),
    "qwen2": Family(_QWEN_WINDOWS, qkv_biases=True),
    "qwen3": Family(("attention_bias", *_QWEN_WINDOWS), head_norms=True),
    "qwen3_moe": Family(("attention_bias", *_QWEN_WINDOWS[:2], *_EXPERTS, *_QWEN_EXPERTS), head_norms=True),
    "granite": Family(("attention_bias", "mlp_bias", *_MULTIPLIERS)),
    "granitemoe": Family(("attention_bias", *_MULTIPLIERS, *_EXPERTS)),
    "phi3": Family(("sliding_window", "partial_rotary_factor", "original_max_position_embeddings")),
    "gemma3_text": Family(
        _GEMMA_KEYS, head_norms=True, update_norms=True, gain_offset=1.0, scales_embeddings=True, activation=GELU_TANH
    ),
}
WRAPPERS = {"gemma3"}  # They add a tower for images, which text never passes through.


class Sizes(NamedTuple):
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head: int
    experts: int  # A dense MLP is the only one.
    active_experts: int  # for each token
    mlp: int  # of one expert

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Sizes":
        hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
        return cls(
            hidden=hidden,
            layers=settings["num_hidden_layers"],
            heads=heads,
            kv_heads=settings.get("num_key_value_heads", heads),
            head=settings.get("head_dim", hidden // heads),
            experts=settings.get("num_local_experts", settings.get("num_experts", 1)),
            active_experts=settings.get("num_experts_per_tok", 1),
            mlp=settings.get("moe_intermediate_size", settings["intermediate_size"]),
        )


class WeightCounts(NamedTuple):
    total: int
    active: int  # what a pass over one token reads


def count_weights(config: Mapping[str, Any]) -> WeightCounts:
    """In the matrices of a model of one of these families."""
    sizes = Sizes.of(FAMILIES[config["model_type"]].settings(config))
    head, expert = config["vocab_size"] * sizes.hidden, 3 * sizes.layers * sizes.hidden * sizes.mlp
    shared = head + 2 * sizes.layers * sizes.hidden * (sizes.heads + sizes.kv_heads) * sizes.head
    embeddings = 0 if config.get("tie_word_embeddings") else head
    return WeightCounts(shared + embeddings + sizes.experts * expert, shared + sizes.active_experts * expert)
