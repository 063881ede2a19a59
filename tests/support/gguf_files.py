"""Writes a model as llama.cpp's converter does, with the format's own writer, names and quantizers."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ARCHITECTURES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "granite", "granitemoe", "phi3")},
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
}
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length",
    "rms_norm_eps": "layer_norm_rms_eps",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "sliding_window": "sliding_window",
    "original_max_position_embeddings": "rope_scaling_orig_ctx_len",
}

_YARN_KEYS = {"attention_factor": "attn_factor", **{key: key for key in ("beta_fast", "beta_slow", "truncate")}}


def write_gguf(source, file, kind="F32", pre="gpt-2", amend=lambda writer: None, fused=False, **options):
    config = AutoConfig.from_pretrained(source)
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(file, architecture, **options)
    for key, name in _KEYS.items():
        if value := getattr(config, key, None):
            getattr(writer, f"add_{name}")(value)
    _add_rope(writer, config)
    _add_tokenizer(writer, source, pre)
    kind = gguf.GGMLQuantizationType[kind]
    tensors = dict(_converted(source, config, architecture))
    for name, tensor in (_fused(tensors) if fused else tensors).items():
        fits = tensor.ndim > 1 and tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0 and "gate_inp" not in name
        own = kind if fits else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quants.quantize(tensor.float().contiguous().numpy(), own), raw_dtype=own)
    amend(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _add_rope(writer, config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(size * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        for key in rope.keys() & _YARN_KEYS:
            add = writer.add_bool if key == "truncate" else writer.add_float32
            add(f"{writer.arch}.rope.scaling.yarn_{_YARN_KEYS[key]}", rope[key])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy())
    for length in ("short", "long") if rope["rope_type"] == "longrope" else ():
        writer.add_tensor(f"rope_factors_{length}.weight", np.array(rope[f"{length}_factor"], np.float32))


def _add_tokenizer(writer, source, pre):
    tokenizer, stored = AutoTokenizer.from_pretrained(source), json.loads((source / "tokenizer.json").read_bytes())
    added = {token["id"]: token for token in stored["added_tokens"]}
    ids = stored["model"]["vocab"] | {token["content"]: index for index, token in added.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType.CONTROL if index in added else 1 for index in range(len(ids))])
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in stored["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def _converted(source, config, architecture):
    number = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, tensor in _stacked(load_file(source / "model.safetensors")).items():
        if architecture in ("llama", "granite", "granitemoe") and ("q_proj" in name or "k_proj" in name):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            tensor = tensor + 1
        if name.endswith("input_linear.weight"):
            layer = name.split(".")[2]
            yield from zip(
                (f"blk.{layer}.ffn_{part}_exps.weight" for part in ("gate", "up")), tensor.chunk(2, 1), strict=True
            )
        else:
            yield names.get_name(name, try_suffixes=(".weight", ".bias")), tensor


def _fused(tensors):
    """As with the converter's --fuse-qkv and --fuse-gate-up-exps."""
    for whole, parts in (("attn_qkv", "attn_q attn_k attn_v"), ("ffn_gate_up_exps", "ffn_gate_exps ffn_up_exps")):
        first = parts.split()[0]
        for name in [name for name in tensors if f".{first}." in name]:
            pieces = [tensors.pop(name.replace(first, part)) for part in parts.split()]
            tensors[name.replace(first, whole)] = torch.cat(pieces, dim=int("exps" in whole))
    return tensors


def _stacked(tensors):
    """The experts of a layer in one tensor for each projection."""
    stacked = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in (name for name in tensors if ".experts.0." in name):
        each = (tensors.get(name.replace(".experts.0.", f".experts.{index}.")) for index in range(256))
        usual = name.replace("block_sparse_moe.experts.0", "feed_forward.experts").replace("model.layers", "layers")
        stacked[name.replace("experts.0", "experts") if "_proj" in name else usual] = torch.stack(
            [one for one in each if one is not None]
        )
    return stacked
