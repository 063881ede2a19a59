"""The families of models that the native engine runs, as data: what each one's class does, beside what Llama's does.

`architecture.py` makes a list of layers from a family and a config, and `reader.py` finds the tensors of each.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from triton_ssd.engines.native.layers import GELU_TANH, SILU, Activation

# The kinds of layers, as `layer_types` names them.
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

Settings = dict[str, Any]

_SHARED_KEYS = {
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
}
_USUAL_KEYS = {"num_experts": "num_local_experts", "top_k_experts": "num_experts_per_tok"}


class Mlp(NamedTuple):
    """A feed-forward branch, by the names of its modules within a layer and of its keys in the config."""

    module: str = "mlp"
    size: str = "intermediate_size"
    router: str | None = None
    is_mixture: bool = False
    switch: str | None = None  # a key, without which the layers have no such branch
    input_norm: str = "post_attention_layernorm"
    output_norm: str | None = None  # It is there only beside another branch.


@dataclass(frozen=True)
class Family:
    # The config keys that its class reads and the engine implements. Any other key of the class that differs from its
    # default sends the model to another engine.
    keys: tuple[str, ...] = ()
    inert_keys: tuple[str, ...] = ()  # keys that its class declares, and that leave the logits of a text alone
    implied: Mapping[str, Any] = field(default_factory=dict)  # what its class does unasked, as other configs ask for it
    mlps: tuple[Mlp, ...] = (Mlp(),)  # the feed-forward branches of a layer
    activation: Activation = SILU
    gain_offset: float = 0.0  # what a norm adds to its stored gains
    scales_embeddings: bool = False  # They are multiplied by the root of their size.
    qkv_biases: bool = False  # It has them whatever `attention_bias` says.
    head_norms: bool = False  # It norms each head's query and key.
    value_norms: bool = False  # It norms each head's value, without gains.
    gated_attention: bool = False  # The query's projection gives each head's gate after its query.
    scales_queries: bool = False  # They are multiplied by a factor that grows with their position.
    sinks: bool = False  # Each head has a learnt score that joins its softmax.
    update_norms: bool = False  # It norms what the mixer and the branches add to the residual stream.
    scales_layers: bool = False  # Each layer ends with a factor on the residual stream.
    scaled_router: bool = False  # The router has a norm of its own, and a factor for each expert.
    interleaved_experts: bool = False  # The experts are stacked as [expert, input, output], with gates and ups in turn.

    def reads(self, key: str) -> bool:
        return key in _SHARED_KEYS or key in self.keys

    def settings(self, config: Mapping[str, Any]) -> Settings:
        """A key of another family means nothing to this one, and `null` means the default."""
        read = {key: value for key, value in config.items() if self.reads(key) and value is not None}
        respelled = {usual: read[key] for key, usual in _USUAL_KEYS.items() if key in read}
        return {**self.implied, **respelled, **read}

    def mlps_of(self, settings: Settings) -> list[Mlp]:
        return [mlp for mlp in self.mlps if not mlp.switch or settings.get(mlp.switch)]


_BIASES = "attention_bias", "mlp_bias"
_WINDOWS = "sliding_window", "layer_types"
_EXPERT_KEYS = "num_local_experts", "num_experts", "num_experts_per_tok"
_EXPERTS = Mlp("mlp.experts", router="mlp.router", is_mixture=True)

_QWEN_WINDOWS = *_WINDOWS, "use_sliding_window", "max_window_layers"
_QWEN_EXPERTS = _EXPERTS._replace(size="moe_intermediate_size")
_QWEN_3_MOE = Family(
    ("attention_bias", "sliding_window", "use_sliding_window", *_EXPERT_KEYS, _QWEN_EXPERTS.size, "norm_topk_prob"),
    mlps=(_QWEN_EXPERTS,),
    head_norms=True,
)
_QWEN_3_5 = Family(
    (
        *("attention_bias", "layer_types", "partial_rotary_factor", "linear_conv_kernel_dim"),
        *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    ),
    gain_offset=1.0,
    head_norms=True,
    gated_attention=True,
)
_QWEN_3_5_MOE = replace(
    _QWEN_3_5,
    keys=(*_QWEN_3_5.keys, *_EXPERT_KEYS, "moe_intermediate_size", "shared_expert_intermediate_size"),
    mlps=(_QWEN_EXPERTS, Mlp("mlp.shared_expert", "shared_expert_intermediate_size", router="mlp.shared_expert_gate")),
)

_MULTIPLIERS = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"
_GRANITE_4 = Family(
    (
        "attention_bias",
        "layer_types",
        "position_embedding_type",
        "shared_intermediate_size",
        *_MULTIPLIERS,
        *_EXPERT_KEYS,
    ),
    inert_keys=(  # Only Mamba layers read them, and the engine has none.
        *("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv", "mamba_expand"),
        *("mamba_chunk_size", "mamba_conv_bias", "mamba_proj_bias", "time_step_limit"),
    ),
    implied={"position_embedding_type": "nope"},
    mlps=(_EXPERTS._replace(switch="num_local_experts"), Mlp("shared_mlp", "shared_intermediate_size")),
)

_GEMMA_MLP = Mlp(input_norm="pre_feedforward_layernorm", output_norm="post_feedforward_layernorm_1")
_GEMMA_EXPERTS = Mlp(
    "experts",
    "moe_intermediate_size",
    router="router",
    is_mixture=True,
    switch="enable_moe_block",
    input_norm="pre_feedforward_layernorm_2",
    output_norm="post_feedforward_layernorm_2",
)
_GEMMA_3 = Family(
    ("attention_bias", *_WINDOWS, "query_pre_attn_scalar", "rope_local_base_freq"),
    mlps=(_GEMMA_MLP,),
    activation=GELU_TANH,
    gain_offset=1.0,
    scales_embeddings=True,
    head_norms=True,
    update_norms=True,
)
_GEMMA_4_UNIFIED = replace(
    _GEMMA_3,
    keys=(
        *("attention_bias", *_WINDOWS, "per_layer_config", "attention_k_eq_v", "final_logit_softcapping"),
        *("num_kv_shared_layers", "use_double_wide_mlp"),
    ),
    inert_keys=("use_bidirectional_attention",),  # Where it covers text too, `is_causal` says so.
    implied={"attention_multiplier": 1.0},
    gain_offset=0.0,
    value_norms=True,
    scales_layers=True,
)
_GEMMA_4 = replace(
    _GEMMA_4_UNIFIED,
    keys=(
        *(*_GEMMA_4_UNIFIED.keys, "hidden_size_per_layer_input", "vocab_size_per_layer_input"),
        *("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"),
    ),
    mlps=(_GEMMA_MLP, _GEMMA_EXPERTS),
    scaled_router=True,
)

_GPT_OSS = Family(
    ("attention_bias", *_WINDOWS, *_EXPERT_KEYS, "swiglu_alpha", "swiglu_limit"),
    implied={"mlp_bias": True},
    mlps=(_EXPERTS,),
    activation=Activation(1.702, limit=7.0, offset=1.0),
    sinks=True,
    interleaved_experts=True,
)

# By the `model_type` of the part that writes text.
FAMILIES = {
    "llama": Family(_BIASES),
    "smollm3": Family((*_BIASES, *_WINDOWS, "use_sliding_window", "no_rope_layers", "no_rope_layer_interval")),
    "mistral": Family(("sliding_window",)),
    "mixtral": Family(("sliding_window", *_EXPERT_KEYS), mlps=(_EXPERTS,)),
    "ministral": Family(_WINDOWS),
    "ministral3": Family(("sliding_window",), scales_queries=True),
    "qwen2": Family(_QWEN_WINDOWS, qkv_biases=True),
    "qwen3": Family(("attention_bias", *_QWEN_WINDOWS), head_norms=True),
    "qwen3_moe": _QWEN_3_MOE,
    "qwen3_next": replace(_QWEN_3_5_MOE, keys=(*_QWEN_3_5_MOE.keys, "norm_topk_prob")),
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5_moe_text": _QWEN_3_5_MOE,
    "granite": Family((*_BIASES, *_MULTIPLIERS)),
    "granitemoe": Family(("attention_bias", *_MULTIPLIERS, *_EXPERT_KEYS), mlps=(_EXPERTS,)),
    "granitemoehybrid": _GRANITE_4,
    "phi3": Family(("sliding_window", "partial_rotary_factor", "original_max_position_embeddings")),
    "gemma3_text": _GEMMA_3,
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4_UNIFIED,
    "gpt_oss": _GPT_OSS,
}
# These types wrap a family with towers for images or audio, which text never passes through.
WRAPPERS = {"gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe"}
