"""What a model's cache takes in memory, estimated from its config. The engine itself goes by its tensors' sizes."""

from typing import Any

from triton_ssd.checkpoints.config import WINDOW
from triton_ssd.engines.native.layers import Footprint
from triton_ssd.engines.planning.capacity import StoreCosts

_FULL = "full_attention"
# Kinds of layers, as a cache names them. Any other counts as full attention.
_WINDOWED = {"sliding_attention", "chunked_attention", "hybrid_sliding"}
_RECURRENT = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_WITHOUT_KV = {"linear_attention", "conv", "moe", "mlp"}
_STATE_DEPTH_KEYS = ("linear_key_head_dim", "linear_head_dim", "mamba_d_state", "ssm_state_size", "state_size")
_USUAL_STATE_DEPTH = 128
_TAIL_DEPTH = 8  # A convolution's tail has 4 positions, of up to twice as many channels as the state.


def has_only_full_attention(config: dict[str, Any], context: int) -> bool:
    return set(_layer_kinds(config, context)) == {_FULL}


def full_attention_costs(config: dict[str, Any], value_bytes: int) -> StoreCosts:
    return StoreCosts(_count_layers(config) * _kv_values(config) * value_bytes)


def cache_costs(config: dict[str, Any], context: int, value_bytes: int) -> StoreCosts:
    window = _first(config, WINDOW)
    own_sizes = {int(index): sizes for index, sizes in (config.get("per_layer_config") or {}).items()}
    shared = {index for index, mode in enumerate(config.get("kv_sharing_modes") or ()) if mode == "reuse"}
    layers = []
    for index, kind in enumerate(_layer_kinds(config, context)):
        sizes = config | own_sizes.get(index, {})
        kv = 0 if kind in _WITHOUT_KV or index in shared else _kv_values(sizes)
        state = _state_values(sizes, kind) if kind in _RECURRENT else 0
        if kv and kind in _WINDOWED and window:
            layers.append(Footprint(recent=kv, lookback=window - 1, state=state))
        else:
            layers.append(Footprint(token=kv, state=state))
    return StoreCosts(*Footprint.total(layers).in_bytes(value_bytes))


def _layer_kinds(config: dict[str, Any], context: int) -> list[str]:
    window = _first(config, WINDOW)
    kinds: list[str] = config.get("layer_types") or ["sliding_attention" if window else _FULL] * _count_layers(config)
    if 0 < window < context:
        return kinds
    return [_FULL if kind in _WINDOWED - _RECURRENT else kind for kind in kinds]


def _count_layers(config: dict[str, Any]) -> int:
    return _first(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers") or 1


def _kv_values(config: dict[str, Any]) -> int:
    heads = _first(config, "num_attention_heads", "n_head", "num_heads", "n_heads") or 1
    size = _first(config, "head_dim") or _first(config, "hidden_size", "n_embd", "d_model") // heads or 1
    return 2 * (_first(config, "num_key_value_heads") or heads) * size


def _state_values(config: dict[str, Any], kind: str) -> int:
    """A state has some values, its depth, for each channel of the layer."""
    channels = (
        _first(config, "linear_num_value_heads") * _first(config, "linear_value_head_dim")
        or _first(config, "linear_num_heads") * _first(config, "linear_head_dim")
        or _first(config, "mamba_num_heads") * _first(config, "mamba_head_dim")
        or _first(config, "mamba_d_ssm")
        or (_first(config, "mamba_expand", "expand") or 2) * _first(config, "hidden_size")
    )
    depth = _first(config, *_STATE_DEPTH_KEYS) or (_USUAL_STATE_DEPTH if kind == "linear_attention" else 0)
    return channels * (depth + _TAIL_DEPTH)


def _first(config: dict[str, Any], *names: str) -> int:
    """The first of these that is set, or 0. Families, and a model's own code, have their own names for a size."""
    return next((int(config[name]) for name in names if isinstance(config.get(name), int | float) and config[name]), 0)
