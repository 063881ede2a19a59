"""Tiny random checkpoints, and Transformers as the oracle for what they should say."""

import copy
import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from triton_ssd.engines.local.decoder import Query

SPECIAL_TOKENS = ["<|end|>", "<|start|>"]
END_TOKEN = 256
VOCAB_SIZE = 258
CONTEXT = 256
SWITCH = 40  # the length beyond which phi3 turns its keys the long way
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TOKENS = tuple(np.random.default_rng(0).integers(0, 256, 150).tolist())

_IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
needs_transformers_5 = pytest.mark.skipif(_IS_TRANSFORMERS_4, reason="needs Transformers 5")

_LLAMA_LIKE = {
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
_LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_GEMMA = {"sliding_window": 6, "attn_logit_softcapping": 0.5}
_YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [2.0, 3.0, 5.0, 8.0, 13.0, 21.0]}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 2.0}
_GEMMA_3 = {
    "head_dim": 16,
    "query_pre_attn_scalar": 30,
    "sliding_window": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 50.0,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_QWEN_3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 10,
}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_QWEN_3_5_MOE = {**_QWEN_3_5, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 28}
_GEMMA_4 = {
    "head_dim": 12,
    "global_head_dim": 24,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": False,
}
_GEMMA_4_DENSE = {**_GEMMA_4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20}
_GEMMA_4_E = {
    **_GEMMA_4,
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_GPT_OSS = {
    "head_dim": 10,
    "sliding_window": 7,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "swiglu_limit": 0.9,  # A good share of the neurons reach it.
    "rope_scaling": {**_YARN_ROPE, "truncate": False},
}
_GRANITE_4 = {**_GRANITE, "layer_types": ["attention"] * 2, "shared_intermediate_size": 52, "mamba_n_heads": 4}
_MINISTRAL_3_ROPE = {**_YARN_ROPE, "factor": 16.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}

# Between them, every feature of the native engine. No size is a multiple of a vector.
# The rotation is spelled as both Transformers 4 and 5 read it.
NATIVE_FAMILIES = {
    "llama": ("llama", {}),
    "llama3-rope": ("llama", {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **_LLAMA3_ROPE}}),
    "llama-biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    "smollm2": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 10, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 80, "rope_scaling": _YARN_ROPE}),
    "granite": ("granite", {**_GRANITE, "attention_bias": True, "mlp_bias": True}),
    "gemma3": ("gemma3_text", {**_GEMMA_3, "tie_word_embeddings": False}),
    "phi4": ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 11, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9}),
    "qwen3-moe": ("qwen3_moe", {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 20}),
    "granite-moe": ("granitemoe", {**_GRANITE, "num_local_experts": 5, "num_experts_per_tok": 4}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "tie_word_embeddings": False}),
    "granite4": ("granitemoehybrid", {**_GRANITE_4, "num_local_experts": 0, "position_embedding_type": "rope"}),
    "granite4-moe": ("granitemoehybrid", {**_GRANITE_4, "num_local_experts": 5, "position_embedding_type": "nope"}),
    "ministral": ("ministral", {"head_dim": 10, "sliding_window": 9, "layer_types": _GEMMA_3["layer_types"][::-1]}),
    "ministral3": ("ministral3", {"head_dim": 10, "rope_parameters": _MINISTRAL_3_ROPE}),
    "qwen3.5": ("qwen3_5_text", _QWEN_3_5),
    "qwen3.5-moe": ("qwen3_5_moe_text", _QWEN_3_5_MOE),
    "qwen3-next": ("qwen3_next", {**_QWEN_3_5_MOE, "norm_topk_prob": False}),
    "gemma4": ("gemma4_unified_text", _GEMMA_4_DENSE),
    "gemma4-moe": ("gemma4_text", {**_GEMMA_4_DENSE, **_GEMMA_4_EXPERTS, "hidden_size_per_layer_input": 0}),
    "gemma4-e": ("gemma4_text", _GEMMA_4_E),
    "gpt-oss": ("gpt_oss", _GPT_OSS),
}
MIXTURES = ("mixtral", "qwen3-moe", "granite-moe", "granite4-moe", "qwen3.5-moe", "qwen3-next", "gemma4-moe", "gpt-oss")
RECURRENT = ("qwen3.5", "qwen3.5-moe", "qwen3-next")
CPU_ONLY = (*MIXTURES, "gemma4", "gemma4-e")
_MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_state": 6, "mamba_chunk_size": 8}
_NEMOTRON_H = {
    "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention"],
    "num_hidden_layers": 4,
    "head_dim": 12,
    "mamba_num_heads": 4,
    "mamba_head_dim": 10,
    "n_groups": 2,
    "ssm_state_size": 6,
    "chunk_size": 8,
}
_GRANITE_4_H = {**_MAMBA_2, "layer_types": ["mamba", "attention"], "shared_intermediate_size": 52}
_JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 6}
_ZAYA = {"head_dim": 12, "num_experts": 3, "moe_intermediate_size": 20, "router_hidden_size": 8}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"], "mamba_d_state": 6}
# Only Transformers runs these. Between them, they take each of the ways in which that engine can use a cache.
OTHER_RECURRENT = {
    "nemotron-h": ("nemotron_h", _LLAMA_LIKE | _NEMOTRON_H),
    "granite4-h": ("granitemoehybrid", _LLAMA_LIKE | _GRANITE_4_H),
    "lfm2": ("lfm2", _LLAMA_LIKE | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "jamba": ("jamba", _LLAMA_LIKE | _JAMBA),
    "bamba": ("bamba", _LLAMA_LIKE | _MAMBA_2 | {"attn_layer_indices": [1]}),
    "mamba2": ("mamba2", {"hidden_size": 32, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 8, "chunk_size": 8}),
    "zaya": ("zaya", _LLAMA_LIKE | _ZAYA),
    "zamba": ("zamba", _LLAMA_LIKE | _ZAMBA),
}
OTHER_FAMILIES = {
    "gpt2": ("gpt2", {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}),
    "gemma2": ("gemma2", {**_LLAMA_LIKE, **_GEMMA, "head_dim": 12, "tie_word_embeddings": False}),
    "phi3": ("phi3", {**_LLAMA_LIKE, "original_max_position_embeddings": SWITCH, "rope_scaling": _LONG_ROPE}),
}


def write_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    """One token for each byte, so that characters often span tokens."""
    vocabulary = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=chat_template)
    fast.save_pretrained(folder)


def write_model(folder, family="llama", seed=0, shard_size="1GB", **overrides):
    model_type, options = (NATIVE_FAMILIES | OTHER_FAMILIES | OTHER_RECURRENT)[family]
    if _IS_TRANSFORMERS_4 and (model_type not in transformers.CONFIG_MAPPING or model_type == "gpt_oss"):
        pytest.skip("needs Transformers 5")  # The older gpt-oss ignores `swiglu_limit`.
    shape = (_LLAMA_LIKE if family in NATIVE_FAMILIES else {}) | options
    tokens = {"vocab_size": VOCAB_SIZE, "eos_token_id": END_TOKEN, "bos_token_id": None, "pad_token_id": None}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(shape | tokens | overrides))
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # The stock initialisation has gains of 1, biases of 0 and flat attention, which would hide mistakes.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
        for name, tensor in model.state_dict().items():
            if name.endswith("layer_scalar"):
                tensor.uniform_(0.5, 1.5)
            elif name.endswith("A_log"):  # With the stock rates, a state forgets a token at once.
                tensor.uniform_(0.002, 0.03).log_()
            elif family in OTHER_RECURRENT and name.endswith(("dt_bias", "dt_proj.bias", "dt_proj_bias")):
                tensor.zero_()  # With the stock steps, hardly anything enters a state of Mamba.
    model.save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return folder


def write_sibling(source, folder, noise=0.02):
    """A model that agrees with `source` on some tokens and not on others, as a real draft does."""
    model = AutoModelForCausalLM.from_pretrained(source)
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * noise)
    model.save_pretrained(folder)
    return folder


def all_logits(model, tokens=TOKENS):
    context = model.open(tokens)
    (logits,) = model.logits([Query(context, (), len(tokens))])
    context.close()
    return logits


def relative_error(logits, exact):
    return np.linalg.norm(logits - exact) / np.linalg.norm(exact)


def edited(source, folder, edit):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def poison_embedding(tensors, token):
    """A tied head keeps a copy of the clean embeddings."""
    embeddings = next(tensor for name, tensor in tensors.items() if "embed" in name or "wte" in name)
    tensors.setdefault("lm_head.weight", embeddings.clone())
    embeddings[token] = float("nan")


def amend(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))
    return file.parent


@cache
def _oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.inference_mode()
def oracle_logits(folder, tokens):
    return _oracle(folder)(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@torch.inference_mode()
def oracle_generate(folder, prompt, count, **options):
    """`generate` on the model alone: greedy, and going on past any end token, unless the options say otherwise."""
    inputs, options = torch.tensor([prompt]), {"do_sample": False, "eos_token_id": None} | options
    output = _oracle(folder).generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count, **options)
    return tuple(output[0, len(prompt) :].tolist())


oracle_greedy = cache(oracle_generate)
