"""From llama.cpp's names for a model's settings and tensors to those of Transformers.

Transformers has such a table too. But it leaves out the scaling of rotary positions, and knows no Granite.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from triton_ssd.checkpoints.gguf.header import Entry, Header
from triton_ssd.checkpoints.gguf.rope import ROPE_TENSORS, Settings, UnsupportedError, rope_scaling
from triton_ssd.errors import StartupError

NAME_THE_ORIGINAL = "Name the original model, in the format of Transformers."


def _head_size(own: Settings) -> int:
    return int(own.get("attention.key_length") or own["embedding_length"] // own["attention.head_count"])


def _llama(own: Settings) -> Settings:
    return {"model_type": "mixtral"} if own.get("expert_count") else {}


def _qwen3_moe(own: Settings) -> Settings:
    return {"num_experts": own["expert_count"], "num_local_experts": None, "norm_topk_prob": True}


def _granite(own: Settings) -> Settings:
    if own.get("rope.scaling.finetuned") is False:  # In this architecture, that turns the rotary positions off.
        raise UnsupportedError("rope.scaling.finetuned")
    return {"attention_multiplier": own.get("attention.scale") or _head_size(own) ** -0.5}


def _phi3(own: Settings) -> Settings:
    head = _head_size(own)
    return {
        "partial_rotary_factor": own.get("rope.dimension_count", head) / head,
        "original_max_position_embeddings": own.get("rope.scaling.original_context_length", own["context_length"]),
    }


def _gemma3(own: Settings) -> Settings:
    """No key holds the scale of attention. It differs in the model of 62 layers, which is how llama.cpp tells."""
    head = own["embedding_length"] // own["attention.head_count"]
    return {
        "query_pre_attn_scalar": head if own["block_count"] == 62 else own["attention.key_length"],
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in _sliding_layers(own)],
        "rope_theta": own["rope.freq_base"],
        "rope_local_base_freq": own.get("rope.freq_base_swa", 10000.0),
        "final_logit_softcapping": own.get("final_logit_softcapping") or None,
    }


def _sliding_layers(own: Settings) -> list[bool]:
    """The pattern has a flag for each layer, or is a period whose last layer sees the whole text."""
    pattern = own.get("attention.sliding_window_pattern", 6) if own.get("attention.sliding_window") else 1
    if isinstance(pattern, list):
        return pattern
    return [not pattern or (layer + 1) % pattern != 0 for layer in range(own["block_count"])]


class _Kind(NamedTuple):
    model_type: str
    amend: Callable[[Settings], Settings] = lambda _: {}
    interleaved: bool = False  # The two elements of a head that turn together are neighbours in q_proj and k_proj.
    gain_offset: float = 0.0  # what the converter added to the gains of norms
    fused: bool = False  # whether Transformers too has queries, keys and values in one tensor
    modules: Mapping[str, str] = {}  # beside the usual ones


_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_KINDS = {
    "llama": _Kind("llama", _llama, interleaved=True),
    "mistral3": _Kind("llama", _llama, interleaved=True),
    "qwen2": _Kind("qwen2"),
    "qwen3": _Kind("qwen3"),
    "qwen3moe": _Kind("qwen3_moe", _qwen3_moe),
    "granite": _Kind("granite", _granite, interleaved=True),
    "granitemoe": _Kind("granitemoe", _granite, interleaved=True),
    "phi3": _Kind("phi3", _phi3, fused=True, modules={"ffn_up": "mlp.gate_up_proj"}),
    "gemma3": _Kind("gemma3_text", _gemma3, gain_offset=1.0, modules=_GEMMA_NORMS),
}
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
# Features that the layer of these families lacks, each with the value that turns it off.
_SWITCHES = {
    "attention.causal": True,
    "attention.rope_pattern": True,
    "attention.temperature_scale": 0,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "prism.hadamard.version": None,
}
_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in ("q", "k")},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
    "ffn_gate_inp": "mlp.gate",
}
_NAME = re.compile(
    r"(blk\.(?P<layer>\d+)\.)?(?P<module>\w+?)(?P<stack>_exps)?(\.(?P<expert>\d+))?\.(?P<part>weight|bias)"
)
# A tower for images, and scales for activations or a KV store of 8 bits.
_UNUSED = re.compile(r"^(v|mm)\.|\.(input|[kv])_scale$")


class Stored(NamedTuple):
    """A tensor, and what the converter did to it."""

    entry: Entry
    interleaved_head: int  # the size of a head, or 0 if its rows are in their order
    offset: float


class Translation:
    def __init__(self, model: str, header: Header) -> None:
        architecture = header.metadata.get("general.architecture")
        if header.metadata.get("general.type", "model") != "model" or architecture not in tuple(_KINDS):
            what = f"{header.metadata.get('general.type', 'model')} of the architecture {architecture!r}"
            cause = f"{model} is a GGUF {what:.100}. Only models of {', '.join(_KINDS)} can be read."
            raise StartupError(cause, NAME_THE_ORIGINAL)
        self._model, self._kind, self._entries = model, _KINDS[architecture], header.tensors
        self._own = {key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()}
        for key in self._own.keys() & {*_REQUIRED_KEYS, *_OPTIONAL_KEYS, *_SWITCHES}:
            self._own[key] = self._for_all_layers(key)

    def config(self, factors: Mapping[str, list[float]]) -> Settings:
        """`factors` has those of `ROPE_TENSORS` that the file has. Every supported Transformers reads this spelling."""
        try:
            config = self._config(factors)
        except UnsupportedError as error:
            raise self._unsupported(*error.args) from error
        for key, off in _SWITCHES.items():
            if self._own.get(key, off) != off:
                raise self._unsupported(key)
        turns_whole_heads = self._own.get("rope.dimension_count") in (None, _head_size(self._own))
        if not turns_whole_heads and "partial_rotary_factor" not in config:
            raise self._unsupported("rope.dimension_count")
        tokens = {f"{role}_token_id": self._own.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
        return {key: value for key, value in config.items() if value is not None} | tokens | {"pad_token_id": None}

    def tensors(self) -> dict[str, Stored]:
        tensors: dict[str, Stored] = {}
        for name, entry in self._entries.items():
            if name not in ROPE_TENSORS and not _UNUSED.search(name):
                tensors |= self._renamed(name, entry)
        return tensors

    def _config(self, factors: Mapping[str, list[float]]) -> Settings:
        own = self._own
        return {
            "model_type": self._kind.model_type,
            "vocab_size": self._entries["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in self._entries,
            "attention_bias": "blk.0.attn_output.bias" in self._entries,
            "mlp_bias": "blk.0.ffn_down.bias" in self._entries,
            "rope_theta": own.get("rope.freq_base", 10000.0),
            "rope_scaling": rope_scaling(own, factors),
            "num_key_value_heads": own["attention.head_count"],
            **{usual: own[key] for key, usual in _REQUIRED_KEYS.items()},
            **{usual: own[key] for key, usual in _OPTIONAL_KEYS.items() if own.get(key)},
            **self._kind.amend(own),
        }

    def _for_all_layers(self, key: str) -> Any:
        """A file may give a setting for each layer, also where they are all the same."""
        if not isinstance(values := self._own[key], list):
            return values
        if len(set(values)) != 1:
            raise self._unsupported(key)
        return values[0]

    def _unsupported(self, key: str) -> StartupError:
        cause = f"{self._model} has {key} = {self._own.get(key)!r:.80}, which is not supported in a GGUF file."
        return StartupError(cause, NAME_THE_ORIGINAL)

    def _renamed(self, name: str, entry: Entry) -> dict[str, Stored]:
        """A fused or stacked tensor becomes several."""
        match, modules = _NAME.fullmatch(name), {**_MODULES, **self._kind.modules}
        if not match or match["module"] not in modules:
            cause = f"{self._model} has the tensor {name:.80}, which is not supported in a GGUF file."
            raise StartupError(cause, NAME_THE_ORIGINAL)
        layer = f"layers.{match['layer']}." if match["layer"] else ""
        tensors = {}
        for expert, whole in _experts(match, entry).items():
            for part, rows in self._unfused(match["module"], whole).items():
                module = modules[part].replace("mlp.", f"mlp.{expert}")
                turns = self._kind.interleaved and part in ("attn_q", "attn_k")
                offset = self._kind.gain_offset if module.endswith("norm") else 0.0
                usual = f"{'' if module == 'lm_head' else 'model.'}{layer}{module}.{match['part']}"
                tensors[usual] = Stored(rows, _head_size(self._own) if turns else 0, offset)
        return tensors

    def _unfused(self, module: str, entry: Entry) -> dict[str, Entry]:
        rows = entry.shape[0]
        if module == "ffn_gate_up":
            return {"ffn_gate": _rows(entry, 0, rows // 2), "ffn_up": _rows(entry, rows // 2, rows)}
        if module == "attn_qkv" and not self._kind.fused:
            keys = self._own["attention.head_count"] * _head_size(self._own)  # where they start
            values = (keys + rows) // 2
            bounds = {"attn_q": (0, keys), "attn_k": (keys, values), "attn_v": (values, rows)}
            return {part: _rows(entry, *bounds[part]) for part in bounds}
        return {module: entry}


def _experts(match: re.Match[str], entry: Entry) -> dict[str, Entry]:
    """By the part of their names that tells them apart. A tensor of no expert has none."""
    if not match["stack"]:
        return {f"experts.{match['expert']}." if match["expert"] else "": entry}
    count, *shape = entry.shape
    return {f"experts.{index}.": _rows(entry, index, index + 1)._replace(shape=shape) for index in range(count)}


def _rows(entry: Entry, start: int, stop: int) -> Entry:
    row_bytes, count = entry.size // entry.shape[0], stop - start
    offset = entry.offset + start * row_bytes
    return entry._replace(offset=offset, size=count * row_bytes, shape=[count, *entry.shape[1:]])
