"""Whether the native engine can run a checkpoint.

Every key of the config must be one that the engine implements or one that is known not to affect the logits.
Anything else, however harmless it may be, is a reason to use the `transformers` engine.
"""

from typing import Any

from triton_ssd.checkpoints.folder import Checkpoint

_COMMON_KEYS = {
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "rms_norm_eps"),
    *("tie_word_embeddings", "rope_theta", "rope_scaling", "rope_parameters"),
}
_QWEN_KEYS = {"sliding_window", "use_sliding_window", "max_window_layers", "layer_types"}
_FAMILY_KEYS = {
    "llama": {"attention_bias", "mlp_bias"},
    "mistral": {"sliding_window"},
    "qwen2": _QWEN_KEYS,
    "qwen3": _QWEN_KEYS | {"attention_bias"},
}
_INERT_KEYS = {
    *("architectures", "dtype", "torch_dtype", "transformers_version", "transformers.js_config", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "is_llama_config", "unsloth_fixed", "unsloth_version"),
    *("initializer_range", "attention_dropout", "pretraining_tp", "gradient_checkpointing", "_name_or_path"),
    *("_attn_implementation_autoset", "_flash_attn_2_enabled", "auto_map"),
}
# Features that the engine lacks, with the value that turns each off.
_OFF_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_mrope": False,
}

# The others change their frequencies as a sequence grows, which a table by position cannot express.
_ROPE_TYPES = {"default", "linear", "llama3", "yarn"}
_ROPE_KEYS = {
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings", "low_freq_factor"),
    *("high_freq_factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}
_LAYER_TYPES = {"full_attention", "sliding_attention"}


def missing_feature(checkpoint: Checkpoint) -> str | None:
    """What the checkpoint needs and the engine lacks, if anything."""
    config = checkpoint.config
    family = config.get("model_type")
    if family not in _FAMILY_KEYS:
        return f"model_type = {family!r}"
    if checkpoint.remote_code and checkpoint.model_code:
        return "a model's own code"
    if not checkpoint.has_safetensors:
        return "weights that are not safetensors"
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if (kind := rope.get("rope_type", rope.get("type", "default"))) not in _ROPE_TYPES:
        return f"rope_type = {kind!r}"
    if kinds := set(config.get("layer_types") or ()) - _LAYER_TYPES:
        return f"layer_types = {sorted(kinds)}"
    return _unknown_key(config, _COMMON_KEYS | _FAMILY_KEYS[family] | _INERT_KEYS) or _unknown_key(rope, _ROPE_KEYS)


def _unknown_key(config: dict[str, Any], known: set[str]) -> str | None:
    for key, value in config.items():
        if key not in known and value is not None and value != _OFF_VALUES.get(key):
            return f"{key} = {value!r:.60}"
    return None
