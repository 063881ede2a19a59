"""Whether the native engine can run a checkpoint.

What counts is what the model's own class in Transformers reads. Where the config moves one of that class's settings
from its default, the engine must implement the setting, or know that it leaves the logits alone.
"""

import math
from collections.abc import Iterator
from typing import Any

from triton_ssd.checkpoints.config import CHANGED_KEYS, rotations, switch_length
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.quantization import unreadable_scheme
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.families import FAMILIES, FULL, LINEAR, SLIDING, WRAPPERS, Family, Settings
from triton_ssd.engines.native.layers import Attention

# These keys matter only to training, or to `generate`.
INERT_KEYS = {
    *("use_cache", "bos_token_id", "eos_token_id", "pad_token_id", "initializer_range", "pretraining_tp"),
    *("attention_dropout", "resid_pdrop", "embd_pdrop"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
}
# Code that all classes share reads these, though a class need not declare them. Each has the value that turns it off.
SHARED_SWITCHES = {"is_causal": True, "partial_rotary_factor": 1}

# The other types change their frequencies with every token of a long text, which a table by position cannot express.
_ROPE_TYPES = {"default", "linear", "llama3", "yarn", "longrope", "proportional"}
_ATTENTION_KINDS = {FULL, SLIDING, "attention"}  # Transformers 4 calls full attention by the last name.
_KEYS_BY_LAYER = {"head_dim", "num_key_value_heads"}


def missing_feature(checkpoint: Checkpoint, context: int, on_gpu: bool) -> str | None:
    config, model_type = checkpoint.text_config, checkpoint.config["model_type"]
    family = FAMILIES.get(config.get("model_type", ""))
    if not family or model_type not in FAMILIES.keys() | WRAPPERS:
        return f"model_type = {config.get('model_type') if model_type in FAMILIES else model_type!r}"
    if checkpoint.remote_code and checkpoint.model_code:
        return "a model's own code"
    if checkpoint.is_pickled:
        return "weights that are not safetensors"
    if feature := unreadable_scheme(checkpoint.quantization) or next(_unknown_settings(family, config), None):
        return feature
    if on_gpu and (feature := _without_gpu_kernels(config, context)):
        return f"{feature} on a GPU"
    return None


def longest_context(checkpoint: Checkpoint, on_gpu: bool) -> int | None:
    """Where the engine cannot run the whole of the model's own context, how much of it it can."""
    return switch_length(checkpoint.text_config, checkpoint.context_within(None)) if on_gpu else None


def _unknown_settings(family: Family, config: dict[str, Any]) -> Iterator[str]:
    settings = family.settings(config)
    yield from _unknown_layers(family, config)
    for key in config[CHANGED_KEYS]:
        if not family.reads(key) and key not in INERT_KEYS and key not in family.inert_keys:
            yield f"{key} = {config[key]!r:.60}"
    for part in (config, *rotations(config)):
        for key, off in SHARED_SWITCHES.items():
            # A proportional rotation covers the whole head, whatever share of it is rotated.
            if part.get(key) not in (None, off) and not family.reads(key) and part.get("rope_type") != "proportional":
                yield f"{key} = {part[key]!r:.60}"
    for rope in rotations(config):
        if (kind := rope.get("rope_type", rope.get("type", "default"))) not in _ROPE_TYPES:
            yield f"rope_type = {kind!r:.60}"
    for key in _keys_out_of_range(family, settings):
        yield f"{key} = {settings.get(key)!r:.60}"


def _unknown_layers(family: Family, config: dict[str, Any]) -> Iterator[str]:
    known = _ATTENTION_KINDS | ({LINEAR} if family.reads("linear_num_key_heads") else set())
    if kinds := set(family.settings(config).get("layer_types", ())) - known:
        yield "Mamba layers" if "mamba_d_state" in config else f"layer_types = {sorted(kinds)}"
    by_layer = {key for overrides in (config.get("per_layer_config") or {}).values() for key in overrides}
    if keys := by_layer - (_KEYS_BY_LAYER if family.reads("per_layer_config") else set()):
        yield f"per_layer_config with {min(keys)}"


def _keys_out_of_range(family: Family, settings: Settings) -> Iterator[str]:
    for mlp in family.mlps_of(settings):
        least = {mlp.size: 1}
        if mlp.is_mixture:
            least |= {"num_local_experts": 2, "num_experts_per_tok": 1}
        yield from (key for key, value in least.items() if settings.get(key, 0) < value)
    if settings.get("hidden_size_per_layer_input") and settings["vocab_size_per_layer_input"] != settings["vocab_size"]:
        yield "vocab_size_per_layer_input"
    if shared := settings.get("num_kv_shared_layers"):
        kinds = settings["layer_types"]
        if set(kinds[:-shared]) != set(kinds):  # as in a head that drafts from the KV of another model
            yield "num_kv_shared_layers"


def _without_gpu_kernels(config: dict[str, Any], context: int) -> str | None:
    """The first of the model's features that only a CPU runs. A new one is named here until a GPU runs it too."""
    arch = Architecture.of(config, context)
    attention = [layer.mixer for layer in arch.layers if isinstance(layer.mixer, Attention)]
    needs = {
        "a mixture of experts": any(branch.experts > 1 for layer in arch.layers for branch in layer.branches),
        "attention sinks": arch.family.sinks,
        "a clamped activation": arch.activation.limit < math.inf,
        "heads whose size or number differs by layer": len({(each.kv_heads, each.head_size) for each in attention}) > 1,
        "KV that layers share": any(each.kv_layer is not None for each in attention),
        "norms on values": arch.family.value_norms,
        "embeddings for each layer": arch.layer_input_size > 0,
        "a factor on each layer": arch.family.scales_layers,
        "capped logits": arch.logit_cap is not None,
        "longrope beyond the original context": switch_length(config, context) is not None,
    }
    return next((feature for feature, needed in needs.items() if needed), None)
