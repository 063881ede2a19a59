"""Whether the native engine can run a checkpoint.

What counts is what the model's own class in Transformers reads. Where the config moves one of that class's settings
from its default, the engine must implement the setting, or know that it leaves the logits alone.
"""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any

from triton_ssd.checkpoints.config import CHANGED_KEYS, rotations, switch_length
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.quantization import unreadable_scheme
from triton_ssd.engines.native.families import FAMILIES, WRAPPERS, Family, Sizes


class Capability(StrEnum):
    """What only some devices have kernels for."""

    EXPERTS = "a mixture of experts"
    TWO_ROTATIONS = "longrope beyond the original context"


CPU_CAPABILITIES = frozenset(Capability)
GPU_CAPABILITIES = frozenset[Capability]()

# They matter to training, or to `generate`.
INERT_KEYS = {
    *("use_cache", "bos_token_id", "eos_token_id", "pad_token_id", "initializer_range", "pretraining_tp"),
    *("attention_dropout", "resid_pdrop", "embd_pdrop"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
}
# Code that all classes share reads these, though a class need not declare them. Each has the value that turns it off.
SHARED_SWITCHES = {"is_causal": True, "partial_rotary_factor": 1}

# The others change their frequencies with every token of a long text, which a table by position cannot express.
_ROPE_TYPES = {"default", "linear", "llama3", "yarn", "longrope"}
_LAYER_TYPES = {"full_attention", "sliding_attention"}


def missing_feature(checkpoint: Checkpoint, context: int, on_gpu: bool) -> str | None:
    """What the checkpoint needs for that many tokens and the engine lacks, if anything."""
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
    lacking = _needs(family, config, context) - (GPU_CAPABILITIES if on_gpu else CPU_CAPABILITIES)
    return f"{min(lacking)} on a {'GPU' if on_gpu else 'CPU'}" if lacking else None


def longest_context(checkpoint: Checkpoint, on_gpu: bool) -> int | None:
    """Where the engine cannot run the whole of the model's own context, how much of it it can."""
    if Capability.TWO_ROTATIONS in (GPU_CAPABILITIES if on_gpu else CPU_CAPABILITIES):
        return None
    return switch_length(checkpoint.text_config, checkpoint.context_within(None))


def _unknown_settings(family: Family, config: dict[str, Any]) -> Iterator[str]:
    for key in config[CHANGED_KEYS]:
        if not family.reads(key) and key not in INERT_KEYS:
            yield f"{key} = {config[key]!r:.60}"
    for part in (config, *rotations(config)):
        for key, off in SHARED_SWITCHES.items():
            if part.get(key) not in (None, off) and not family.reads(key):
                yield f"{key} = {part[key]!r:.60}"
    for rope in rotations(config):
        if (kind := rope.get("rope_type", rope.get("type", "default"))) not in _ROPE_TYPES:
            yield f"rope_type = {kind!r:.60}"
    if kinds := set(family.settings(config).get("layer_types", ())) - _LAYER_TYPES:
        yield f"layer_types = {sorted(kinds)}"


def _needs(family: Family, config: dict[str, Any], context: int) -> set[Capability]:
    needs = {
        Capability.EXPERTS: Sizes.of(family.settings(config)).experts > 1,
        Capability.TWO_ROTATIONS: switch_length(config, context) is not None,
    }
    return {capability for capability, needed in needs.items() if needed}
