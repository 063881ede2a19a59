"""From llama.cpp's names for a model's settings to those of Transformers.

Transformers has such a table too. But it leaves out the scaling of rotary positions, and knows no Granite.
"""

import re
from collections.abc import Mapping
from typing import Any

from triton_ssd.checkpoints.gguf.architectures import ARCHITECTURES, Architecture
from triton_ssd.checkpoints.gguf.header import NAME_THE_ORIGINAL, GgufModel, TensorInfo
from triton_ssd.checkpoints.gguf.rope import Settings
from triton_ssd.errors import StartupError

_REQUIRED_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL_KEYS = {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
# Features that a family lacks unless it reads the key, each with the value that turns it off.
_SWITCHES = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.kv_source_map": None,
    "attention.max_alibi_bias": 0,
    "attention.rope_pattern": True,
    "attention.shared_kv_layers": 0,
    "attention.temperature_scale": 0,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "hidden_activation": None,
    "prism.hadamard.version": None,
    "rope.scaling.alpha": 0,
    "swiglu_clamp_exp": 0,
}
_PATTERNS = "attention.recurrent_layers", "attention.sliding_window_pattern"
_LAYER = re.compile(r"blk\.(\d+)\.")


def read_model(
    name: str, metadata: Settings, entries: Mapping[str, TensorInfo], factors: Mapping[str, list[float]]
) -> tuple[GgufModel, Architecture]:
    kind, architecture = metadata.get("general.type", "model"), metadata.get("general.architecture")
    if kind != "model" or architecture not in tuple(ARCHITECTURES):
        what = f"{kind} of the architecture {architecture!r}"
        cause = f"{name} is a GGUF {what:.100}. Only models of {', '.join(ARCHITECTURES)} can be read."
        raise StartupError(cause, NAME_THE_ORIGINAL)
    metadata = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    mtp_layers = range(metadata["block_count"] - metadata.get("nextn_predict_layers", 0), metadata["block_count"])
    entries = {key: entry for key, entry in entries.items() if _layer_of(key) not in mtp_layers}
    file = GgufModel(name, metadata | {"block_count": mtp_layers.start}, entries, factors)
    if not 0 < file["block_count"] <= len(entries):
        raise file.unsupported("block_count")
    for key in file.keys() & {*_REQUIRED_KEYS, *_OPTIONAL_KEYS, *_SWITCHES, *_PATTERNS}:
        if isinstance(file[key], list):
            file[key] = _per_layer(file, key, mtp_layers, key in _PATTERNS + ARCHITECTURES[architecture].reads)
    return file, ARCHITECTURES[architecture]


def translated_config(file: GgufModel, architecture: Architecture) -> Settings:
    """It is spelt so that both Transformers 4 and 5 read it."""
    config = {
        "model_type": architecture.model_type,
        "vocab_size": file.entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.entries,
        "attention_bias": any(name.endswith(".attn_output.bias") for name in file.entries),
        "mlp_bias": "blk.0.ffn_down.bias" in file.entries,
        "num_key_value_heads": file["attention.head_count"],
        **{usual: file[key] for key, usual in _REQUIRED_KEYS.items()},
        **{usual: file[key] for key, usual in _OPTIONAL_KEYS.items() if file.get(key)},
        **architecture.rotation(file),
        **architecture.amend(file),
    }
    for key, off in _SWITCHES.items():
        if file.get(key, off) != off and key not in architecture.reads:
            raise file.unsupported(key)
    if file.get("rope.dimension_count") not in (None, file.head_size) and "partial_rotary_factor" not in config:
        raise file.unsupported("rope.dimension_count")
    tokens = {f"{role}_token_id": file.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
    return {key: value for key, value in config.items() if value is not None} | tokens | {"pad_token_id": None}


def _per_layer(file: GgufModel, key: str, mtp_layers: range, may_differ: bool) -> Any:
    """A file may list a setting for each layer, also where they are all the same."""
    values = file[key][: mtp_layers.start]
    if len(file[key]) not in (mtp_layers.start, mtp_layers.stop) or not (may_differ or len(set(values)) == 1):
        raise file.unsupported(key)
    return values if may_differ else values[0]


def _layer_of(name: str) -> int:
    return int(match[1]) if (match := _LAYER.match(name)) else -1
