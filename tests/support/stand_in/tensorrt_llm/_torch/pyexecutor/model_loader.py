"""It goes by the files alone, and never sees the `dtype` and `trust_remote_code` that `LLM` was given."""

import json
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file


class Model(NamedTuple):
    dtype: torch.dtype  # that it would run in. It computes in float32 all the same, so that tests can be exact.
    logits: Callable


def load_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    if (dtype := config.dtype or torch.bfloat16) == torch.float32:
        raise RuntimeError("rmsnorm failed to dispatch data type Float")
    files = tuple(sorted(file.resolve() for file in Path(folder).glob("*.safetensors")))
    if not files:
        raise RuntimeError(f"No weight files found in {folder}.")
    return Model(dtype, _logits(config.architectures[0], config.to_json_string(), files))


@cache
def _logits(architecture, config, files):
    """The architecture's class is its own, whatever code the checkpoint has for it."""
    kind = getattr(transformers, architecture)
    config = kind.config_class.from_dict(json.loads(config))
    weights = {name: tensor for file in files for name, tensor in load_file(file).items()}
    model = kind.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, attn_implementation="eager"
    ).eval()
    return lru_cache(4096)(lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0])
