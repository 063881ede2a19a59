"""The scaling of rotary positions in a GGUF file, spelt as every supported Transformers reads it."""

import math
from collections.abc import Mapping
from typing import Any

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # They are settings.

Settings = dict[str, Any]  # the metadata, without the architecture's name in front

_YARN_KEYS = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"}
_STILL = 1e20  # The converter writes 1e30.


class UnsupportedError(Exception):
    """Its argument is a key of the file, whose value no config of Transformers can express."""


def rope_scaling(own: Settings, factors: Mapping[str, list[float]]) -> Settings | None:
    """`factors` has those of `ROPE_TENSORS` that the file has."""
    scaling = {key.removeprefix("rope.scaling."): own[key] for key in own if key.startswith("rope.scaling.")}
    kind, gain = scaling.get("type", "linear"), scaling.get("attn_factor")
    factor = scaling.get("factor") or own.get("rope.scale_linear") or 1
    original = scaling.get("original_context_length") or own["context_length"]
    every, short, long = map(factors.get, ROPE_TENSORS)
    if long:
        lengths = {"original_max_position_embeddings": original, "factor": own["context_length"] / original}
        gains = {"attention_factor": gain} if gain else {}
        return {"type": "longrope", "short_factor": short, "long_factor": long, **lengths, **gains}
    if kind not in ("none", "linear", "yarn"):
        raise UnsupportedError("rope.scaling.type")
    is_scaled = kind != "none" and factor != 1
    if every and is_scaled:
        raise UnsupportedError("rope.scaling.factor")
    if kind == "yarn" and is_scaled:
        return _yarn(scaling, factor, original)
    if gain not in (None, 1):
        raise UnsupportedError("rope.scaling.attn_factor")
    if every:  # A divisor for each frequency, which is what `longrope` is for a text within its original context.
        within = {"original_max_position_embeddings": own["context_length"], "factor": 1.0, "attention_factor": 1.0}
        return {"rope_type": "longrope", "short_factor": every, "long_factor": every, **within}
    return {"rope_type": "linear", "factor": factor} if is_scaled else None


def turning_pairs(divisors: list[float]) -> int:
    """Gemma 4 turns only the first pairs of a head. Its file stops the others by a huge divisor of their frequency."""
    count = divisors.count(1)
    if any(divisor < _STILL for divisor in divisors[count:]):
        raise UnsupportedError("rope_freqs.weight")
    return count


def _yarn(scaling: Settings, factor: float, original: int) -> Settings:
    if scaling.get("yarn_ext_factor", 1) not in (1, -1):  # -1 stands for the default.
        raise UnsupportedError("rope.scaling.yarn_ext_factor")
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": _yarn_gain(scaling, factor) * scaling.get("attn_factor", 1.0),
        **{usual: scaling[key] for key, usual in _YARN_KEYS.items() if key in scaling},
    }


def _yarn_gain(scaling: Settings, factor: float) -> float:
    """What multiplies both queries and keys."""

    def usual(weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if not (given := scaling.get("yarn_attn_factor")):
        return usual() / usual(scaling.get("yarn_log_multiplier", 0.0))
    # The converter writes either of two settings here: `attention_factor`, which replaces the usual gain, or
    # `attn_factor`, which multiplies it. Released models use the second to cancel it, and are known by that.
    return 1.0 if math.isclose(given * usual(), 1, rel_tol=1e-4) else float(given)
