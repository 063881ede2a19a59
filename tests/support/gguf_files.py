"""Writes a model as llama.cpp's converter does, with the format's own writer, names and quantizers.

For the tiny models in F32, the keys and the tensors are those of the converter in llama-cpp-python 0.3.38, apart from
the keys under `general`, which describe the file.
"""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.gguf_tensors import converted, fuse, merge_delta_inputs

ARCHITECTURES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "granite", "granitemoe", "phi3", "smollm3")},
    "mixtral": "llama",
    "ministral3": "mistral3",
    "granitemoehybrid": "granitemoe",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
}
_KEYS = {
    "max_position_embeddings": ["context_length"],
    "hidden_size": ["embedding_length"],
    "intermediate_size": ["feed_forward_length"],
    "moe_intermediate_size": ["expert_feed_forward_length"],
    "shared_intermediate_size": ["expert_shared_feed_forward_length"],
    "shared_expert_intermediate_size": ["expert_shared_feed_forward_length"],
    "num_attention_heads": ["attention.head_count"],
    "num_key_value_heads": ["attention.head_count_kv"],
    "head_dim": ["attention.key_length", "attention.value_length"],
    "rms_norm_eps": ["attention.layer_norm_rms_epsilon"],
    "num_local_experts": ["expert_count"],
    "num_experts": ["expert_count"],
    "num_experts_per_tok": ["expert_used_count"],
    "top_k_experts": ["expert_used_count"],
    "embedding_multiplier": ["embedding_scale"],
    "attention_multiplier": ["attention.scale"],
    "residual_multiplier": ["residual_scale"],
    "logits_scaling": ["logit_scale"],
    "final_logit_softcapping": ["final_logit_softcapping"],
    "linear_conv_kernel_dim": ["ssm.conv_kernel"],
    "linear_key_head_dim": ["ssm.state_size"],
    "linear_num_key_heads": ["ssm.group_count"],
    "linear_num_value_heads": ["ssm.time_step_rank"],
    "mamba_d_conv": ["ssm.conv_kernel"],
    "mamba_d_state": ["ssm.state_size"],
    "mamba_n_groups": ["ssm.group_count"],
    "mamba_n_heads": ["ssm.time_step_rank"],
}
_YARN_KEYS = {
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "llama_4_scaling_beta": "attention.temperature_scale",
    **{key: f"rope.scaling.yarn_{key}" for key in ("beta_fast", "beta_slow", "truncate")},
}
_GEMMA_4_MARKERS = re.compile(r'<\|?(channel|tool_call|tool_response|")\|?>')


def write_gguf(source, file, kind="F32", pre="gpt-2", amend=lambda writer: None, fused=False, merged=True, **options):
    """Without `merged`, Qwen3.5 has the four inputs of a delta layer apart, as its earlier files have."""
    config = json.loads((source / "config.json").read_bytes())
    architecture = _architecture(config)
    writer = gguf.GGUFWriter(file, architecture, **options)
    for key, value in _settings(config, architecture).items():
        if value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, _value_type(value))
    _add_tokenizer(writer, source, pre)
    tensors = _rope_tensors(source, config) | converted(load_file(source / "model.safetensors"), config, architecture)
    if merged and architecture == "qwen35":
        merge_delta_inputs(tensors)
    if fused:
        fuse(tensors)
    for name, tensor in tensors.items():
        own = _tensor_type(name, tensor, gguf.GGMLQuantizationType[kind])
        writer.add_tensor(name, gguf.quants.quantize(tensor.float().contiguous().numpy(), own), raw_dtype=own)
    amend(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _architecture(config):
    is_dense = config["model_type"] == "granitemoehybrid" and not config["num_experts_per_tok"]
    return "granite" if is_dense else ARCHITECTURES[config["model_type"]]


def _value_type(value):
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)


def _tensor_type(name, tensor, kind):
    is_matrix = tensor.ndim > 1 and name.endswith(".weight") and not re.search("gate_inp|conv1d", name)
    fits = is_matrix and tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
    return kind if fits and (kind.name != "MXFP4" or "_exps" in name) else gguf.GGMLQuantizationType.F32


def _head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _rope(config):
    return config["rope_parameters"].get("full_attention", config["rope_parameters"])


def _settings(config, architecture):
    keys = {key: config[usual] for usual, keys in _KEYS.items() for key in keys if config.get(usual) is not None}
    keys["block_count"] = config["num_hidden_layers"] + config.get("mtp_num_hidden_layers", 0)
    return keys | _rope_settings(config) | _OWN_SETTINGS.get(architecture, lambda _: {})(config)


def _rope_settings(config):
    rope, local = _rope(config), config["rope_parameters"].get("sliding_attention", {})
    keys = {"rope.freq_base": float(rope["rope_theta"]), "rope.freq_base_swa": local.get("rope_theta")}
    if rope["rope_type"] in ("linear", "yarn", "longrope"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope.get("factor")}
    if rope["rope_type"] == "yarn":
        keys |= {key: rope.get(usual) for usual, key in _YARN_KEYS.items()}
    return keys


def _llama(config):
    return {"vocab_size": config["vocab_size"], "rope.dimension_count": _head_size(config)}


def _smollm3(config):
    return _llama(config) | {"attention.rope_pattern": list(map(bool, config["no_rope_layers"]))}


def _granite(config):
    if config["model_type"] != "granitemoehybrid":
        return _llama(config)
    return _llama(config) | {
        "attention.head_count_kv": [config["num_key_value_heads"]] * config["num_hidden_layers"],
        "ssm.inner_size": config["mamba_expand"] * config["hidden_size"],
        "rope.scaling.finetuned": True,
    }


def _phi3(config):
    original = config["original_max_position_embeddings"]
    stretch = np.log(config["max_position_embeddings"] / original) / np.log(original)
    return {
        "rope.dimension_count": int(_head_size(config) * _rope(config)["partial_rotary_factor"]),
        "rope.scaling.original_context_length": original,
        "rope.scaling.type": None,
        "rope.scaling.attn_factor": float(np.sqrt(1 + stretch)) if "long_factor" in _rope(config) else None,
        "attention.sliding_window": config["sliding_window"] or 0,
    }


def _qwen3_next(config):
    predictors = config.get("mtp_num_hidden_layers", 0)
    recurrent = [kind == "linear_attention" for kind in config["layer_types"]]
    return {
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "attention.recurrent_layers": recurrent + [False] * predictors,
        "full_attention_interval": 4,
        "rope.dimension_count": int(config["head_dim"] * _rope(config)["partial_rotary_factor"]),
        "nextn_predict_layers": predictors or None,
    }


def _qwen35(config):
    return _qwen3_next(config) | {"rope.dimension_sections": [11, 11, 10, 0]}


def _window(config):
    return {"attention.sliding_window": config["sliding_window"]}


def _gpt_oss(config):
    return _window(config) | {"expert_feed_forward_length": config["intermediate_size"]}


def _gemma4(config):
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    full, sharing = next(iter(config["per_layer_config"].values())), config["num_kv_shared_layers"]
    keys = _window(config) | {
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": sharing,
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: full["head_dim"], f"{key}_swa": config["head_dim"]}
    if "num_key_value_heads" in full:
        keys["attention.head_count_kv"] = [(config if each else full)["num_key_value_heads"] for each in slides]
    if config["use_double_wide_mlp"]:
        size = config["intermediate_size"]
        keys["feed_forward_length"] = [size] * (len(slides) - sharing) + [2 * size] * sharing
    return keys


_OWN_SETTINGS = {
    "llama": _llama,
    "mistral3": _llama,
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoe": _granite,
    "phi3": _phi3,
    "qwen3next": _qwen3_next,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "gemma3": _window,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}


def _rope_tensors(source, config):
    rope, size = _rope(config), _head_size(config)
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(source))[0]}
    if rope["rope_type"] == "proportional":
        pairs = _gemma4(config)["attention.key_length"] // 2
        turning = int(pairs * rope["partial_rotary_factor"])
        return {"rope_freqs.weight": torch.where(torch.arange(pairs) < turning, 1, 1e30)}
    lengths = ("short", "long") if rope["rope_type"] == "longrope" else ()
    return {f"rope_factors_{length}.weight": torch.tensor(rope[f"{length}_factor"]) for length in lengths}


def _add_tokenizer(writer, source, pre):
    tokenizer, stored = AutoTokenizer.from_pretrained(source), json.loads((source / "tokenizer.json").read_bytes())
    added = {token["id"]: token for token in stored["added_tokens"]}
    ids = stored["model"]["vocab"] | {token["content"]: index for index, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    types = [gguf.TokenType.CONTROL if index in added else gguf.TokenType.NORMAL for index in range(len(ids))]
    if stored["model"]["byte_fallback"]:
        writer.add_tokenizer_model("gemma4")
        writer.add_token_scores([-1000.0] * len(tokens))
        writer.add_add_space_prefix(False)
        writer.add_add_bos_token(True)
        types = list(map(_gemma4_type, tokens, types))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in stored["model"]["merges"]])
    if tokenizer.bos_token:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def _gemma4_type(token, usual):
    if _GEMMA_4_MARKERS.fullmatch(token):
        return gguf.TokenType.USER_DEFINED
    return gguf.TokenType.BYTE if re.fullmatch("<0x..>", token) else usual
