"""The architectures of llama.cpp that can be read, each as what sets it apart from `llama`.

As in llama.cpp, the model is what the file says. The converter writes no key for Mistral's sliding window, for YaRN's
`mscale` outside `mistral3`, for gpt-oss's `swiglu_limit` or for Qwen's `norm_topk_prob`. So a model that changes one of
those must be served from its original.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from triton_ssd.checkpoints.gguf.header import GgufModel
from triton_ssd.checkpoints.gguf.rope import Settings, rope_scaling, rotated_pairs


def _rotation(file: GgufModel) -> Settings:
    return {"rope_theta": file.get("rope.freq_base", 10000.0), "rope_scaling": rope_scaling(file, file.factors)}


def _fraction(part: int, whole: int) -> float:
    """Transformers multiplies this by the whole and rounds down, which must give the part again."""
    share = part / whole
    return share if share * whole >= part else math.nextafter(share, 1)


def _windows(file: GgufModel, period: int) -> list[str]:
    slides = [False] * file["block_count"]
    if file.get("attention.sliding_window"):
        slides = file.pattern("attention.sliding_window_pattern", period)
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _llama(file: GgufModel) -> Settings:
    return {"model_type": "mixtral"} if file.get("expert_count") else {}


def _mistral3(file: GgufModel) -> Settings:
    if not (beta := file.get("attention.temperature_scale")):
        return _llama(file)
    if file.get("expert_count"):
        raise file.unsupported("attention.temperature_scale")
    rope = rope_scaling(file, file.factors) or {"rope_type": "default"}
    step = file.get("rope.scaling.original_context_length") or file["context_length"]
    queries = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": step}
    return {"model_type": "ministral3", "head_dim": file.head_size, "rope_scaling": rope | queries}


def _smollm3(file: GgufModel) -> Settings:
    return {"no_rope_layers": [int(has_rope) for has_rope in file.pattern("attention.rope_pattern", 4)]}


def _qwen3_moe(file: GgufModel) -> Settings:
    return {"num_experts": file["expert_count"], "num_local_experts": None, "norm_topk_prob": True}


def _qwen35(file: GgufModel) -> Settings:
    """Its gated delta layers borrow the keys of Mamba."""
    if file["ssm.time_step_rank"] % file["ssm.group_count"]:
        raise file.unsupported("ssm.time_step_rank")
    recurrent = file.pattern("attention.recurrent_layers", file.get("full_attention_interval", 4))
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "head_dim": file.head_size,
        "partial_rotary_factor": _fraction(file["rope.dimension_count"], file.head_size),
        "linear_conv_kernel_dim": file["ssm.conv_kernel"],
        "linear_num_key_heads": file["ssm.group_count"],
        "linear_key_head_dim": file["ssm.state_size"],
        "linear_num_value_heads": file["ssm.time_step_rank"],
        "linear_value_head_dim": file["ssm.inner_size"] // file["ssm.time_step_rank"],
    }


def _qwen35_moe(file: GgufModel) -> Settings:
    shared = {"shared_expert_intermediate_size": file["expert_shared_feed_forward_length"]}
    return _qwen35(file) | _qwen3_moe(file) | shared


def _granite(file: GgufModel) -> Settings:
    """Granite 4 has a shared MLP, which is the only one if it has no experts."""
    shared = file.get("expert_shared_feed_forward_length")
    if file.get("rope.scaling.finetuned") is False:  # In this architecture, that turns the rotary positions off.
        raise file.unsupported("rope.scaling.finetuned")
    scale = {"attention_multiplier": file.get("attention.scale") or file.head_size**-0.5}
    if not file.get("expert_count"):
        return scale | {"model_type": "granite", "intermediate_size": shared or file["feed_forward_length"]}
    if not shared:
        return scale | {"model_type": "granitemoe"}
    layers = {"layer_types": ["attention"] * file["block_count"], "position_embedding_type": "rope"}
    mamba = {"mamba_n_heads": 1}  # Transformers checks that it divides the width, though no layer reads it.
    return scale | layers | mamba | {"model_type": "granitemoehybrid", "shared_intermediate_size": shared}


def _phi3(file: GgufModel) -> Settings:
    return {
        "partial_rotary_factor": _fraction(file.get("rope.dimension_count", file.head_size), file.head_size),
        "original_max_position_embeddings": file.get("rope.scaling.original_context_length", file["context_length"]),
    }


def _gemma3(file: GgufModel) -> Settings:
    """No key holds the scale of attention. It differs in the model of 62 layers, which is how llama.cpp tells."""
    head = file["embedding_length"] // file["attention.head_count"]
    return {
        "query_pre_attn_scalar": head if file["block_count"] == 62 else file["attention.key_length"],
        "layer_types": _windows(file, 6),
        "rope_theta": file["rope.freq_base"],
        "rope_local_base_freq": file.get("rope.freq_base_swa", 10000.0),
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
    }


def _gemma4(file: GgufModel) -> Settings:
    input_size = file.get("embedding_length_per_layer_input", 0)
    embeddings = "per_layer_token_embd.weight" if input_size else "token_embd.weight"
    return {
        **_gemma4_attention(file),
        **_gemma4_mlp(file),
        "hidden_size_per_layer_input": input_size,
        "vocab_size_per_layer_input": file.entries[embeddings].shape[0],
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
    }


def _gemma4_attention(file: GgufModel) -> Settings:
    """A key without `_swa` describes the layers of full attention. If K = V, those store no values."""
    kinds = _windows(file, 6)
    if kinds[-1] != "full_attention":  # Transformers would make it so.
        raise file.unsupported("attention.sliding_window_pattern")
    first_full = kinds.index("full_attention")
    keys_are_values = all(f"blk.{first_full}.attn_{part}.weight" not in file.entries for part in ("v", "qkv"))
    kv_heads = file.by_layer("attention.head_count_kv")
    usual = kv_heads[kinds.index("sliding_attention")] if "sliding_attention" in kinds else kv_heads[-1]
    full = kv_heads[-1] if keys_are_values else usual
    if kv_heads != [full if kind == "full_attention" else usual for kind in kinds]:
        raise file.unsupported("attention.head_count_kv")
    return {
        "layer_types": kinds,
        "head_dim": file["attention.key_length_swa"],
        "global_head_dim": file.head_size,
        "num_key_value_heads": usual,
        "num_global_key_value_heads": full,
        "attention_k_eq_v": keys_are_values,
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
    }


def _gemma4_mlp(file: GgufModel) -> Settings:
    """The layers that read another's KV may have an MLP of twice the size."""
    sizes = file.by_layer("feed_forward_length")
    sharing = file.get("attention.shared_kv_layers", 0)
    is_wide = sizes[-1] == 2 * sizes[0]
    if sizes != [sizes[0]] * (len(sizes) - sharing) + [sizes[-1] if is_wide else sizes[0]] * sharing:
        raise file.unsupported("feed_forward_length")
    return {
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": is_wide,
        "enable_moe_block": bool(file.get("expert_count")),
        "num_experts": file.get("expert_count") or None,
        "top_k_experts": file.get("expert_used_count") or None,
        "num_local_experts": None,
        "num_experts_per_tok": None,
    }


def _gemma4_rotation(file: GgufModel) -> Settings:
    if rope_scaling(file, {}):
        raise file.unsupported("rope.scaling.factor")
    if file.get("rope.dimension_count_swa") not in (None, file["attention.key_length_swa"]):
        raise file.unsupported("rope.dimension_count_swa")
    share = _fraction(2 * rotated_pairs(file), file.head_size)
    full = {"rope_type": "proportional", "rope_theta": file["rope.freq_base"], "partial_rotary_factor": share}
    sliding = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 10000.0)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _gpt_oss(file: GgufModel) -> Settings:
    if file.get("rope.freq_base_swa") not in (None, file["rope.freq_base"]):
        raise file.unsupported("rope.freq_base_swa")
    # The released models do not round the ends of YaRN's ramp, and their first files have no key to say so.
    file.setdefault("rope.scaling.yarn_truncate", False)
    return {
        "layer_types": _windows(file, 2),
        "head_dim": file.head_size,
        "intermediate_size": file["expert_feed_forward_length"],
        "moe_intermediate_size": None,
        "rope_scaling": rope_scaling(file, file.factors) or {"rope_type": "default"},
    }


class Architecture(NamedTuple):
    model_type: str
    amend: Callable[[GgufModel], Settings] = lambda _: {}  # None takes a key out of the config.
    rotation: Callable[[GgufModel], Settings] = _rotation
    reads: tuple[str, ...] = ()  # keys that `amend` honours, also where they differ between layers
    interleaved: bool = False  # The two elements of each rotary pair are neighbours in q_proj and k_proj.
    tiled: bool = False  # Value heads are ordered as the first of each key head, then the second of each, and so on.
    gated: bool = False  # Each head of q_proj has a gate after it.
    gain_offset: float = 0.0  # what the converter added to the gains of norms
    fused: bool = False  # whether Transformers too has queries, keys and values in one tensor
    experts: str = "mlp.experts"
    names: Mapping[str, str] = {}  # of modules or of whole tensors, beside the usual ones


_GEMMA3_NAMES = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4_NAMES = {
    **_GEMMA3_NAMES,
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_QWEN35_NAMES = {
    "ssm_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
_GRANITE_NAMES = {f"ffn_{part}_shexp": f"shared_mlp.{part}_proj" for part in ("gate", "up", "down")}
_QWEN35 = Architecture("qwen3_5_text", _qwen35, tiled=True, gated=True, gain_offset=1.0, names=_QWEN35_NAMES)
_GRANITE = Architecture("granite", _granite, interleaved=True, names=_GRANITE_NAMES)

ARCHITECTURES = {
    "llama": Architecture("llama", _llama, interleaved=True),
    "mistral3": Architecture("llama", _mistral3, reads=("attention.temperature_scale",), interleaved=True),
    "smollm3": Architecture("smollm3", _smollm3, reads=("attention.rope_pattern",), interleaved=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen3next": _QWEN35._replace(model_type="qwen3_next", amend=_qwen35_moe, tiled=False),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35._replace(model_type="qwen3_5_moe_text", amend=_qwen35_moe),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "phi3": Architecture("phi3", _phi3, fused=True, names={"ffn_up": "mlp.gate_up_proj"}),
    "gemma3": Architecture("gemma3_text", _gemma3, gain_offset=1.0, names=_GEMMA3_NAMES),
    "gemma4": Architecture(
        "gemma4_text",
        _gemma4,
        _gemma4_rotation,
        reads=("attention.head_count_kv", "feed_forward_length", "attention.shared_kv_layers"),
        experts="experts",
        names=_GEMMA4_NAMES,
    ),
    "gpt-oss": Architecture(
        "gpt_oss", _gpt_oss, names={"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"}
    ),
}
