"""Tiny models that a GGUF file can hold whole: what the format has no key for is as in the released models."""

import shutil

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from tests.support.models import amend, edited

_MSCALES = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
_MINISTRAL_ROPE = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16, **_MSCALES}
AS_RELEASED = {
    "gemma3": {"query_pre_attn_scalar": 16, "rope_local_base_freq": 1e4, "layer_types": None, "num_hidden_layers": 6},
    "qwen2": {"use_sliding_window": False},
    "qwen3-moe": {"norm_topk_prob": True},
    "qwen3-next": {"norm_topk_prob": True},
    "mixtral": {"sliding_window": None},
    "granite4": {"num_experts_per_tok": 0, "intermediate_size": 52},
    "granite4-moe": {"position_embedding_type": "rope"},
    "gpt-oss": {"swiglu_limit": 7.0},
    "ministral3": {"rope_parameters": _MINISTRAL_ROPE},
}
GEMMA_4_SPECIAL = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_response>"]
_GEMMA_4_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn>{{ message.role }}\n{{ message.content }}<turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)


def with_predictor(source, folder):
    """Qwen3.5 and Qwen3-Next are published with a layer of attention that predicts a further token."""

    def add(tensors):
        own = {name: tensor for name, tensor in tensors.items() if name.startswith("model.layers.1.")}
        tensors |= {name.replace("model.layers.1", "mtp.layers.0"): tensor for name, tensor in own.items()}
        hidden = len(tensors["model.norm.weight"])
        tensors["mtp.fc.weight"] = torch.ones(hidden, 2 * hidden)

    return amend(edited(source, folder, add) / "config.json", mtp_num_hidden_layers=1)


def with_gemma_4_tokenizer(source, folder):
    """Its pieces are text, with merges that cross words and lines, and it falls back to bytes."""
    merges = [("\n", "\n"), ("a", "b"), ("\u2581", "ab"), ("\u2581", "\u2581"), ("b", "\u2581a"), ("\u2581", "a")]
    pieces = [*GEMMA_4_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"\n\u2581ab", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    roles = {"bos_token": "<bos>", "eos_token": "<eos>", "extra_special_tokens": GEMMA_4_SPECIAL}
    shutil.copytree(source, folder)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_GEMMA_4_TEMPLATE, **roles).save_pretrained(
        folder
    )
    return folder
