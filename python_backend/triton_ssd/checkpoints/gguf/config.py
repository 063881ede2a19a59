"""From llama.cpp's names for a model's settings to those of Transformers.

Transformers has such a table too. But it leaves out the scaling of rotary positions, and knows no Granite.
"""

import re
from collections.abc import Mapping
from typing import Any

from triton_ssd.checkpoints.gguf.architectures import ARCHITECTURES, GgufModel
from triton_ssd.checkpoints.gguf.header import Header
from triton_ssd.checkpoints.gguf.names import StoredTensor, UnknownTensorError, renamed_tensors
from triton_ssd.checkpoints.gguf.rope import Settings, UnsupportedError
from triton_ssd.errors import StartupError

NAME_THE_ORIGINAL = "Name the original model, in the format of Transformers."

_REQUIRED_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL_KEYS = {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
# Features that a family lacks unless it reads the key, each with the value that turns it off.
_SWITCHES = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.kv_source_map": None,
    "attention.max_alibi_bias": 0,
    "attention.rope_pattern": True,
    "attention.shared_kv_layers": 0,
    "attention.temperature_scale": 0,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "hidden_activation": None,
    "prism.hadamard.version": None,
    "rope.scaling.alpha": 0,
    "swiglu_clamp_exp": 0,
}
_PATTERNS = "attention.recurrent_layers", "attention.sliding_window_pattern"
_LAYER = re.compile(r"blk\.(\d+)\.")


class Translation:
    """A file's header as a config and named tensors. `factors` has the values of its `ROPE_TENSORS`."""

    def __init__(self, model: str, header: Header, factors: Mapping[str, list[float]]) -> None:
        architecture = header.metadata.get("general.architecture")
        if header.metadata.get("general.type", "model") != "model" or architecture not in tuple(ARCHITECTURES):
            what = f"{header.metadata.get('general.type', 'model')} of the architecture {architecture!r}"
            cause = f"{model} is a GGUF {what:.100}. Only models of {', '.join(ARCHITECTURES)} can be read."
            raise StartupError(cause, NAME_THE_ORIGINAL)
        self._model, self._architecture = model, ARCHITECTURES[architecture]
        self._metadata = metadata = {
            key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()
        }
        mtp_layers = range(metadata["block_count"] - metadata.get("nextn_predict_layers", 0), metadata["block_count"])
        metadata["block_count"] = mtp_layers.start
        entries = {name: entry for name, entry in header.tensors.items() if _layer_of(name) not in mtp_layers}
        self._file = GgufModel(metadata, entries, factors)
        if not 0 < metadata["block_count"] <= len(entries):
            raise self._unsupported("block_count")
        for key in metadata.keys() & {*_REQUIRED_KEYS, *_OPTIONAL_KEYS, *_SWITCHES, *_PATTERNS}:
            if isinstance(metadata[key], list):
                metadata[key] = self._per_layer(key, mtp_layers)

    def config(self) -> Settings:
        """It is spelt so that both Transformers 4 and 5 read it."""
        try:
            config = self._config()
        except UnsupportedError as error:
            raise self._unsupported(*error.args) from error
        for key, off in _SWITCHES.items():
            if self._metadata.get(key, off) != off and key not in self._architecture.reads:
                raise self._unsupported(key)
        rotates_whole_heads = self._metadata.get("rope.dimension_count") in (None, self._file.head_size)
        if not rotates_whole_heads and "partial_rotary_factor" not in config:
            raise self._unsupported("rope.dimension_count")
        tokens = {f"{role}_token_id": self._metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
        return {key: value for key, value in config.items() if value is not None} | tokens | {"pad_token_id": None}

    def tensors(self) -> dict[str, StoredTensor]:
        try:
            return renamed_tensors(self._file, self._architecture)
        except UnknownTensorError as error:
            cause = f"{self._model} has the tensor {error!s:.80}, which is not supported in a GGUF file."
            raise StartupError(cause, NAME_THE_ORIGINAL) from error

    def _config(self) -> Settings:
        metadata, entries = self._metadata, self._file.entries
        return {
            "model_type": self._architecture.model_type,
            "vocab_size": entries["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in entries,
            "attention_bias": any(name.endswith(".attn_output.bias") for name in entries),
            "mlp_bias": "blk.0.ffn_down.bias" in entries,
            "num_key_value_heads": metadata["attention.head_count"],
            **{usual: metadata[key] for key, usual in _REQUIRED_KEYS.items()},
            **{usual: metadata[key] for key, usual in _OPTIONAL_KEYS.items() if metadata.get(key)},
            **self._architecture.rotation(self._file),
            **self._architecture.amend(self._file),
        }

    def _per_layer(self, key: str, mtp_layers: range) -> Any:
        """A file may list a setting for each layer, also where they are all the same."""
        values = self._metadata[key][: mtp_layers.start]
        if len(self._metadata[key]) not in (mtp_layers.start, mtp_layers.stop):
            raise self._unsupported(key)
        if key in (*_PATTERNS, *self._architecture.reads):
            return values
        if len(set(values)) != 1:
            raise self._unsupported(key)
        return values[0]

    def _unsupported(self, key: str) -> StartupError:
        value = self._metadata.get(key, self._file.factors.get(key))
        cause = f"{self._model} has {key} = {value!r:.80}, which is not supported in a GGUF file."
        return StartupError(cause, NAME_THE_ORIGINAL)


def _layer_of(name: str) -> int:
    """The layer's number, or -1 for a tensor outside the layers."""
    return int(match[1]) if (match := _LAYER.match(name)) else -1
