"""What llama.cpp's converter does to a model's tensors. The names come from the format's own table."""

import re

import gguf
import torch

_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
# The table knows these only by other names. They apply in their order.
_RESPELLINGS = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"_proj_bias$": "_proj.bias",
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"router\.scale$": "router.proj.scale",
    r"router\.per_expert_scale$": "experts.down_proj.scale",
    r"block_sparse_moe\.input_linear": "mlp.experts.gate_up_proj",
    r"shared_mlp\.input_linear": "shared_mlp.gate_up_proj",
    r"shared_mlp\.output_linear": "shared_mlp.down_proj",
    r"block_sparse_moe\.experts\.w1": "mlp.experts.gate_proj",
    r"block_sparse_moe\.experts\.w2": "mlp.experts.down_proj",
    r"block_sparse_moe\.experts\.w3": "mlp.experts.up_proj",
}


def converted(stored, config, architecture):
    layers = config["num_hidden_layers"]
    number = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names, tensors = gguf.get_tensor_name_map(number, layers + 1), {}
    for name, tensor in _stacked(stored).items():
        usual = _respelt(name, config)
        for part, values in _parts(usual, _changed(name, tensor, config, architecture), config, architecture).items():
            own = names.get_name(part, try_suffixes=(".weight", ".bias", ".scale"))
            tensors[own or part.replace("model.layers", "blk").replace("mtp_fc", "nextn.eh_proj")] = values
    return tensors


def _stacked(tensors):
    """The experts of a layer in one tensor for each projection."""
    stacked = {name: tensor for name, tensor in tensors.items() if not re.search(r"\.experts\.\d", name)}
    for name in (name for name in tensors if ".experts.0." in name):
        each = (tensors.get(name.replace(".experts.0.", f".experts.{index}.")) for index in range(256))
        stacked[name.replace("experts.0", "experts")] = torch.stack([one for one in each if one is not None])
    return stacked


def _respelt(name, config):
    """A layer that predicts a further token follows the model's own."""
    for pattern, usual in _RESPELLINGS.items():
        name = re.sub(pattern, usual, name)
    predictor = f"model.layers.{config['num_hidden_layers']}"
    name = name.replace("mtp.layers.0", predictor).replace("mtp.fc", f"{predictor}.mtp_fc")
    return name.replace("shared_mlp", "mlp.shared_expert" if config.get("num_local_experts") else "mlp")


def _changed(name, tensor, config, architecture):
    is_hybrid = "linear_num_key_heads" in config
    if architecture in _INTERLEAVED and re.search("[qk]_proj", name):
        heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if (architecture == "gemma3" or is_hybrid) and name.endswith("norm.weight") and "linear_attn" not in name:
        return tensor + 1
    if architecture == "gpt-oss" and re.search(r"experts\.\w+_proj$", name):
        return tensor.mT
    if "linear_attn" in name:
        tensor = -tensor.exp() if name.endswith("A_log") else tensor.squeeze(1) if "conv1d" in name else tensor
        return tensor if architecture == "qwen3next" else _tiled(name, tensor, config)
    return tensor


def _tiled(name, tensor, config):
    """The first value head of each key head, then the second of each, and so on."""
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def tile(values):
        return values.unflatten(0, (key_heads, value_heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

    if re.search("qkv|conv1d", name):
        start = 2 * key_heads * config["linear_key_head_dim"]
        return torch.cat([tensor[:start], tile(tensor[start:])])
    if "out_proj" in name:
        return tile(tensor.T).T
    return tensor if "norm" in name else tile(tensor)


def _parts(name, tensor, config, architecture):
    if "in_proj_qkvz" in name:
        heads, key = config["linear_num_key_heads"], config["linear_key_head_dim"]
        values = (len(tensor) // heads - 2 * key) // 2
        *qkv, gate = (
            part.flatten(0, 1) for part in tensor.unflatten(0, (heads, -1)).split([key, key, values, values], 1)
        )
        layer = f"blk.{name.split('.')[2]}"
        return {f"{layer}.attn_qkv.weight": torch.cat(qkv), f"{layer}.attn_gate.weight": gate}
    if "gate_up_proj" not in name or architecture in ("phi3", "gemma4"):
        return {name: tensor}
    gate, up = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, -2)
    return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}


def fuse(tensors):
    """As with the converter's --fuse-qkv and --fuse-gate-up-exps."""
    _join(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    _join(tensors, "ffn_gate_up_exps.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight")


def merge_delta_inputs(tensors):
    _join(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    _join(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")


def _join(tensors, whole, *parts):
    for name in [name for name in tensors if re.search(rf"\.{parts[0]}\b", name)]:
        if all(name.replace(parts[0], part) in tensors for part in parts):
            pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], whole)] = torch.cat(pieces, dim=int("exps" in whole))
