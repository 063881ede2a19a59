"""Configs in the spellings that their makers publish, with keys that Transformers respells or never reads.

Each has the billions of weights in its text part. A key that has its class's default is mostly left out.
"""

_QWEN_3_5 = {
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "eos_token_id": 248044,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_QWEN_27B = {
    **_QWEN_3_5,
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "output_gate_type": "swish",
    "partial_rotary_factor": 0.25,
}
_QWEN_NEXT = {
    "model_type": "qwen3_next",
    "full_attention_interval": 4,
    "intermediate_size": 5120,
    "mlp_only_layers": [],
    "partial_rotary_factor": 0.25,
    "rope_scaling": None,
    "rope_theta": 10000000,
    "use_sliding_window": False,
}
_GEMMA_4 = {
    "model_type": "gemma4_text",
    "final_logit_softcapping": 30.0,
    "global_head_dim": 512,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
_GEMMA_E2B = {
    **_GEMMA_4,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_key_value_heads": 1,
    "num_global_key_value_heads": None,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "num_experts": None,
}
_GEMMA_26B = {
    **_GEMMA_4,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
_GPT_OSS = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "experts_per_token": 4,
    "initial_context_length": 4096,
    "router_aux_loss_coef": 0.9,
    "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
}
_GRANITE_MICRO = {
    "model_type": "granitemoehybrid",
    "vocab_size": 100352,
    "hidden_size": 2560,
    "shared_intermediate_size": 8192,
    "num_hidden_layers": 40,
    "layer_types": ["attention"] * 40,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "mamba_d_head": 40,
    "normalization_function": "rmsnorm",
    "position_embedding_type": "rope",
    "rope_scaling": None,
    "rope_theta": 10000000,
    "tie_word_embeddings": True,
}
_MINISTRAL_3 = {
    "model_type": "mistral3",
    "text_config": {
        "model_type": "ministral3",
        "hidden_size": 3072,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
    },
    "tie_word_embeddings": True,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
}
_MINISTRAL = {
    "model_type": "mistral",
    "vocab_size": 131072,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "head_dim": 128,
    "layer_types": (["full_attention"] + ["sliding_attention"] * 3) * 9,
    "sliding_window": 32768,
    "rope_theta": 1e8,
}

PUBLISHED = {
    "Qwen3.6-27B": ({"model_type": "qwen3_5", "text_config": _QWEN_27B}, 27),
    "Qwen3.5-35B-A3B": ({"model_type": "qwen3_5_moe", "text_config": _QWEN_3_5}, 35),
    "Qwen3-Next-80B-A3B": (_QWEN_NEXT, 80),
    "gemma-4-E2B": ({"model_type": "gemma4", "text_config": _GEMMA_E2B}, 4.6),
    "gemma-4-26B-A4B": ({"model_type": "gemma4", "text_config": _GEMMA_26B}, 25.2),
    "gpt-oss-20b": (_GPT_OSS, 21),
    "granite-4.0-micro": (_GRANITE_MICRO, 3.4),
    "Ministral-3-3B": (_MINISTRAL_3, 3.4),
    "Ministral-8B": (_MINISTRAL, 8),
    "Mistral-Small-3.1-24B": ({"model_type": "mistral3"}, 23.6),
}
