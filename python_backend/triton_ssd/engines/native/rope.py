"""The tables of the rotary position embedding (RoPE).

Element i of a head is rotated with element i + pairs. Any elements beyond twice the pairs stay as they are.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.families import SLIDING, Settings
from triton_ssd.engines.native.layers import Attention


class RotationTable(NamedTuple):
    angles: torch.Tensor  # [position, cos or sin, pair]
    query_scales: torch.Tensor | None  # [position]: a factor on the whole of each query


def rotation_tables(arch: Architecture) -> dict[str, RotationTable]:
    """A table for each `Attention.rotation`. The layers that share one have heads of one size."""
    mixers = (layer.mixer for layer in arch.layers)
    head_sizes = {each.rotation: each.head_size for each in mixers if isinstance(each, Attention) and each.rotation}
    return {rotation: _table(arch, rotation, head_size) for rotation, head_size in head_sizes.items()}


def _table(arch: Architecture, rotation: str, head_size: int) -> RotationTable:
    rope = _parameters(arch.settings, rotation)
    kind: str = rope.get("rope_type") or rope.get("type", "default")
    if kind == "default":
        rotated = int(head_size * rope.get("partial_rotary_factor", 1))
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, rotated, 2) / rotated)
        scale = 1.0
    else:
        which = {"layer_type": rotation} if rotation in _rope_of(arch.settings) else {}
        frequencies, scale = _scaled_frequencies(arch.config, kind, seq_len=arch.max_context, **which)
    positions = torch.arange(arch.max_context, dtype=torch.float32)
    query_scales = _query_scales(rope, positions) if arch.family.scales_queries else None
    return RotationTable(_cos_and_sin(positions, frequencies).mul_(scale), query_scales)


def _rope_of(settings: Settings) -> Settings:
    return settings.get("rope_parameters") or settings.get("rope_scaling") or {}


def _parameters(settings: Settings, rotation: str) -> Settings:
    """The RoPE parameters over the other settings, since Transformers 4 keeps the base among those."""
    rope = _rope_of(settings)
    if rotation in rope:  # Each kind of layer has its own.
        rope = rope[rotation]
    elif rotation == SLIDING:  # That is how Transformers 4 says it of Gemma 3.
        rope = {"rope_theta": settings["rope_local_base_freq"]}
    return settings | rope


def _cos_and_sin(positions: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
    """Cosines and sines are computed in place, since the table of a long context has hundreds of megabytes."""
    table = positions[:, None, None] * frequencies.expand(2, -1)
    table[:, 0].cos_()
    table[:, 1].sin_()
    return table


def _scaled_frequencies(config: Mapping[str, Any], kind: str, **options: Any) -> Any:
    """The frequencies, and the factor on cos and sin. Transformers takes seconds to import, and only this needs it."""
    from transformers import CONFIG_MAPPING
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config_class = CONFIG_MAPPING[config["model_type"]]
    stored = {key: value for key, value in config.items() if not _is_derived(config_class, key)}
    parsed = config_class.from_dict(copy.deepcopy(stored))
    return ROPE_INIT_FUNCTIONS[kind](parsed, device=torch.device("cpu"), **options)


def _is_derived(config_class: type, key: str) -> bool:
    """Our text config also has values that its class computes, and would refuse to be given."""
    member = getattr(config_class, key, None)
    return isinstance(member, property) and member.fset is None


def _query_scales(rope: dict[str, Any], positions: torch.Tensor) -> torch.Tensor | None:
    """Attention grows sharper with each multiple of the original context."""
    if not (beta := rope.get("llama_4_scaling_beta")):
        return None
    original = rope.get("original_max_position_embeddings") or rope["max_position_embeddings"]
    scales: torch.Tensor = 1 + beta * torch.log1p(positions // original)
    return scales
