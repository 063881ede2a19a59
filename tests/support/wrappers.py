"""Tiny models within their wrappers for images and audio, as most families are published."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.models import END_TOKEN, TOKENS, write_tokenizer

_TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN = {"vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}}
_GEMMA_4_TOWERS = {
    "vision_config": _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 4},
    "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 8},
}
_GEMMA_4_EMBEDDERS = {"vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8, "patch_size": 2}, "audio_config": {}}

# By `model_type`: the tiny model within, and the rest of the config.
WRAPPED = {
    "gemma3": ("gemma3", {"vision_config": _TOWER | {"image_size": 32}, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4-e", _GEMMA_4_TOWERS),
    "gemma4_unified": ("gemma4", _GEMMA_4_EMBEDDERS),
    "mistral3": ("ministral3", {"vision_config": _TOWER | {"model_type": "pixtral"}, "image_token_index": 257}),
    "qwen3_5": ("qwen3.5", _QWEN),
    "qwen3_5_moe": ("qwen3.5-moe", _QWEN),
}


@torch.no_grad()
def write_wrapped(source, folder, wrapper):
    """Only the wrapper says that the head is tied. Returns the folder, and the wrapper's logits for `TOKENS`."""
    text = json.loads((source / "config.json").read_bytes()) | {"pad_token_id": END_TOKEN}
    config = AutoConfig.for_model(wrapper, text_config=text, tie_word_embeddings=True, **WRAPPED[wrapper][1])
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.model.language_model.load_state_dict(AutoModelForCausalLM.from_pretrained(source).model.state_dict())
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder, model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
