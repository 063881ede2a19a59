"""Adapters that PEFT writes for the tiny models, and PEFT as the oracle for what they should say."""

import shutil
import warnings

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

TOKENS = (*range(0, 258, 9), 257)


def write_adapter(base, folder, vocab_size=None, saving=None, **options):
    """Returns the logits of the model as it was trained, with its adapter apart, after each of `tokens_of`."""
    model = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    torch.manual_seed(2)
    if vocab_size:
        model.resize_token_embeddings(vocab_size)
    defaults = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = get_peft_model(model, LoraConfig(**defaults | options)).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)
        model.save_pretrained(folder, **saving or {})
        return model(torch.tensor([tokens_of(vocab_size)]), use_cache=False).logits[0].numpy()


def tokens_of(vocab_size=None):
    return (*(token for token in TOKENS if token < (vocab_size or 258)), *range(258, vocab_size or 0))


def beside(base, adapter, folder):
    return shutil.copytree(adapter, shutil.copytree(base, folder), dirs_exist_ok=True)
