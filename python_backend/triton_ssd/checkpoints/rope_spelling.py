"""Transformers has two spellings of the rotary positions, and a config that was edited by hand often has both.

Version 5 saves `rope_parameters`, with the theta inside. Model cards say to add the older `rope_scaling`, which then
replaces all of it, so that the model would run on its family's default theta.
"""

from importlib.metadata import version
from typing import Any

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.overlay import with_config
from triton_ssd.errors import StartupError

_TYPE_KEYS = ("rope_type", "type")
_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor", "llama_4_scaling_beta")  # They hold under any scaling.


def with_rope_as_meant(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint itself, unless its config needs mending. The user's files stay as they are."""
    whole = checkpoint.config
    if not isinstance(config := whole.get("text_config") or whole, dict):
        return checkpoint  # Transformers says what is wrong with it.
    saved, added = (config.get(key) or {} for key in ("rope_parameters", "rope_scaling"))
    if not (isinstance(saved, dict) and isinstance(added, dict)):
        return checkpoint
    _check_readable(checkpoint.name, config)
    if "full_attention" in saved or config.get("model_type") == "gemma3_text":
        # Where each kind of layer has its own rotation, the two are merged, and `type` would lose to `rope_type`.
        scaling = {"rope_type": added["type"]} | added if "type" in added else added
    else:
        _check_theta(checkpoint.name, config, saved, added)
        scaling = _lost(config, saved) | added if added else {}
    if scaling == added:
        return checkpoint
    mended = config | {"rope_scaling": scaling}
    return with_config(checkpoint, mended if config is whole else whole | {"text_config": mended})


def _lost(config: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """What `rope_scaling` must carry along, since it replaces `rope_parameters`."""
    keys = _UNSCALED_KEYS if _is_scaled(saved) else saved.keys() - set(_TYPE_KEYS)
    return {key: saved[key] for key in sorted(keys) if key in saved and key not in config}


def _is_scaled(rope: dict[str, Any]) -> bool:
    return any(rope.get(key, "default") != "default" for key in _TYPE_KEYS)


def _check_readable(model: str, config: dict[str, Any]) -> None:
    """Transformers 4, which TensorRT-LLM pins, would skip the new key and run the model with the default rotation."""
    only_new = config.get("rope_parameters") and "rope_theta" not in config
    if only_new and (installed := version("transformers")).startswith("4."):
        raise StartupError(
            f"{model} has rope_parameters in its config.json, which Transformers {installed} cannot read.",
            "In a copy of the model, give them as rope_theta and rope_scaling instead.",
        )


def _check_theta(model: str, config: dict[str, Any], saved: dict[str, Any], added: dict[str, Any]) -> None:
    """Of two thetas, each version of Transformers would take another. Without any, it would take a default."""
    outer, inner = config.get("rope_theta"), saved.get("rope_theta")
    if outer and inner and outer != inner:
        raise StartupError(
            f"{model} has rope_theta = {outer!r:.40} in its config.json, and {inner!r:.40} within rope_parameters.",
            "Remove the one that the model was not trained with.",
        )
    if _is_scaled(saved) and not (outer or inner or added.get("rope_theta")):
        raise StartupError(
            f"{model} has rope_parameters in its config.json that scale the positions, and no rope_theta.",
            "Put the model's own rope_theta back into rope_parameters.",
        )
