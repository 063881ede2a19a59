"""The scaling of rotary positions in a GGUF file, spelt so that both Transformers 4 and 5 read it."""

import math
from collections.abc import Mapping
from typing import Any

from triton_ssd.checkpoints.gguf.header import GgufModel

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # not weights

Settings = dict[str, Any]

_SCALING = "rope.scaling."
_YARN_KEYS = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"}
_UNROTATED = 1e20  # A divisor from here on stops a pair's rotation. The converter writes 1e30.


def rope_scaling(file: GgufModel, factors: Mapping[str, list[float]]) -> Settings | None:
    scaling = {key.removeprefix(_SCALING): value for key, value in file.items() if key.startswith(_SCALING)}
    kind = scaling.get("type", "linear")
    gain = scaling.get("attn_factor")
    factor = scaling.get("factor") or file.get("rope.scale_linear") or 1
    original = scaling.get("original_context_length") or file["context_length"]
    divisors, short, long = map(factors.get, ROPE_TENSORS)
    if long:
        lengths = {"original_max_position_embeddings": original, "factor": file["context_length"] / original}
        gains = {"attention_factor": gain} if gain else {}
        return {"type": "longrope", "short_factor": short, "long_factor": long, **lengths, **gains}
    if kind not in ("none", "linear", "yarn"):
        raise file.unsupported("rope.scaling.type")
    is_scaled = kind != "none" and factor != 1
    if divisors and is_scaled:
        raise file.unsupported("rope.scaling.factor")
    if kind == "yarn" and is_scaled:
        return _yarn(file, scaling, factor, original)
    if gain not in (None, 1):
        raise file.unsupported("rope.scaling.attn_factor")
    if divisors:  # A divisor for each frequency, which is what `longrope` is for a text within its original context.
        within = {
            "original_max_position_embeddings": file["context_length"],
            "factor": 1.0,
            "attention_factor": 1.0,
        }
        return {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, **within}
    return {"rope_type": "linear", "factor": factor} if is_scaled else None


def rotated_pairs(file: GgufModel) -> int:
    """Gemma 4 rotates only the first pairs of a head. Its file divides the others' frequency by a huge number."""
    divisors = file.factors["rope_freqs.weight"]
    count = divisors.count(1)
    if any(divisor < _UNROTATED for divisor in divisors[count:]):
        raise file.unsupported("rope_freqs.weight")
    return count


def _yarn(file: GgufModel, scaling: Settings, factor: float, original: int) -> Settings:
    if scaling.get("yarn_ext_factor", 1) not in (1, -1):  # -1 stands for the default.
        raise file.unsupported("rope.scaling.yarn_ext_factor")
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": _yarn_gain(scaling, factor) * scaling.get("attn_factor", 1.0),
        **{usual: scaling[key] for key, usual in _YARN_KEYS.items() if key in scaling},
    }


def _yarn_gain(scaling: Settings, factor: float) -> float:
    """The factor that multiplies both queries and keys."""

    def usual(weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if not (given := scaling.get("yarn_attn_factor")):
        return usual() / usual(scaling.get("yarn_log_multiplier", 0.0))
    # The converter writes either of two settings here: `attention_factor`, which replaces the usual gain, or
    # `attn_factor`, which multiplies it. Released models use the second only to cancel the gain, which tells it apart.
    return 1.0 if math.isclose(given * usual(), 1, rel_tol=1e-4) else float(given)
