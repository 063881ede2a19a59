"""Joins the tensors of a GGUF file as Transformers expects each family to store them. The native engine needs none."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]
Config = Mapping[str, Any]


def as_transformers_stores(config: Config, tensors: Tensors) -> Tensors:
    """Takes the parts out of `tensors` layer by layer, so that they are freed as the joined ones come."""
    if join := _JOINS.get(config["model_type"]):
        for index in range(config["num_hidden_layers"]):
            prefix = f"model.layers.{index}."
            layer = {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
            join(config, layer)
            tensors |= {prefix + name: tensor for name, tensor in layer.items()}
    return tensors


def _stacks(layer: Tensors, experts: str, count: int, part: str = "weight") -> list[torch.Tensor]:
    """Takes the experts' gate, up and down projections out of the layer, each as [expert, output, input]."""
    return [
        torch.stack([layer.pop(f"{experts}.{index}.{name}_proj.{part}") for index in range(count)])
        for name in ("gate", "up", "down")
    ]


def _mixtral(config: Config, layer: Tensors) -> None:
    for name in [name for name in layer if name.startswith("mlp.")]:
        own = name.replace("gate_proj", "w1").replace("down_proj", "w2").replace("up_proj", "w3")
        layer[own.replace("mlp.", "block_sparse_moe.")] = layer.pop(name)


def _granite(config: Config, layer: Tensors) -> None:
    gates, ups, downs = _stacks(layer, "mlp.experts", config["num_local_experts"])
    layer["block_sparse_moe.router.layer.weight"] = layer.pop("mlp.gate.weight")
    layer["block_sparse_moe.input_linear.weight"] = torch.cat([gates, ups], 1)
    layer["block_sparse_moe.output_linear.weight"] = downs
    if config.get("shared_intermediate_size"):
        gate, up, down = (layer.pop(f"shared_mlp.{name}_proj.weight") for name in ("gate", "up", "down"))
        layer["shared_mlp.input_linear.weight"], layer["shared_mlp.output_linear.weight"] = torch.cat([gate, up]), down


def _gemma4(config: Config, layer: Tensors) -> None:
    if config["enable_moe_block"]:
        gates, ups, downs = _stacks(layer, "experts", config["num_experts"])
        layer["experts.gate_up_proj"], layer["experts.down_proj"] = torch.cat([gates, ups], 1), downs


def _gpt_oss(config: Config, layer: Tensors) -> None:
    """Its matrices are [expert, input, output], where the outputs of gate and up take turns."""
    for part, ending in (("weight", ""), ("bias", "_bias")):
        gates, ups, downs = _stacks(layer, "mlp.experts", config["num_local_experts"], part)
        for name, stack in (("gate_up", torch.stack([gates, ups], 2).flatten(1, 2)), ("down", downs)):
            layer[f"mlp.experts.{name}_proj{ending}"] = stack.movedim(1, -1).contiguous()


def _qwen3_next(config: Config, layer: Tensors) -> None:
    """Each key head has its query, key, values and gates together."""
    if (qkv := layer.pop("linear_attn.in_proj_qkv.weight", None)) is not None:
        heads, gates = config["linear_num_key_heads"], layer.pop("linear_attn.in_proj_z.weight")
        keys = heads * config["linear_key_head_dim"]
        parts = [part.unflatten(0, (heads, -1)) for part in (*qkv.split([keys, keys, len(gates)]), gates)]
        layer["linear_attn.in_proj_qkvz.weight"] = torch.cat(parts, 1).flatten(0, 1)


_JOINS: dict[str, Callable[[Config, Tensors], None]] = {
    "mixtral": _mixtral,
    "granitemoe": _granite,
    "granitemoehybrid": _granite,
    "gemma4_text": _gemma4,
    "gpt_oss": _gpt_oss,
    "qwen3_next": _qwen3_next,
}
