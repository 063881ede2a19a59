"""From llama.cpp's names for a model's settings and tensors to those of Transformers.

Transformers has such a table too. But it leaves out the scaling of rotary positions, and knows no Granite.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from triton_ssd.checkpoints.gguf.header import Entry, Header
from triton_ssd.errors import StartupError

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # They are settings.

Settings = dict[str, Any]  # the metadata, without the architecture's name in front


def _llama(own: Settings) -> Settings:
    return {"model_type": "mixtral"} if own.get("expert_count") else {}


def _qwen3_moe(own: Settings) -> Settings:
    return {"num_experts": own["expert_count"], "num_local_experts": None, "norm_topk_prob": True}


def _phi3(own: Settings) -> Settings:
    head = own["embedding_length"] // own["attention.head_count"]
    return {
        "partial_rotary_factor": own.get("rope.dimension_count", head) / head,
        "original_max_position_embeddings": own.get("rope.scaling.original_context_length", own["context_length"]),
    }


def _gemma3(own: Settings) -> Settings:
    """No key holds the scale of attention. It differs in the model of 62 layers, which is how llama.cpp tells."""
    head = own["embedding_length"] // own["attention.head_count"]
    return {
        "query_pre_attn_scalar": head if own["block_count"] == 62 else own["attention.key_length"],
        "rope_local_base_freq": own.get("rope.freq_base_swa", 10000.0),
        "final_logit_softcapping": own.get("final_logit_softcapping") or None,
    }


class _Kind(NamedTuple):
    model_type: str
    amend: Callable[[Settings], Settings] = lambda _: {}
    interleaved: bool = False  # The two elements of a head that turn together are neighbours in q_proj and k_proj.
    gain_offset: float = 0.0  # what the converter added to the gains of norms
    modules: Mapping[str, str] = {}  # beside the usual ones


_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_KINDS = {
    "llama": _Kind("llama", _llama, interleaved=True),
    "qwen2": _Kind("qwen2"),
    "qwen3": _Kind("qwen3"),
    "qwen3moe": _Kind("qwen3_moe", _qwen3_moe),
    "granite": _Kind("granite", interleaved=True),
    "granitemoe": _Kind("granitemoe", interleaved=True),
    "phi3": _Kind("phi3", _phi3, modules={"ffn_up": "mlp.gate_up_proj"}),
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
_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in ("q", "k")},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
}
_NAME = re.compile(
    r"(blk\.(?P<layer>\d+)\.)?(?P<module>\w+?)(?P<stack>_exps)?(\.(?P<expert>\d+))?\.(?P<part>weight|bias)"
)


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
            raise StartupError(
                f"{model} is a GGUF {what:.100}. Only models of {', '.join(_KINDS)} can be read.",
                "Name the original model, in the format of Transformers.",
            )
        self._kind, self._entries = _KINDS[architecture], header.tensors
        self._own = {key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()}

    def config(self, factors: Mapping[str, list[float]]) -> Settings:
        """`factors` has those of `ROPE_TENSORS` that the file has. Every supported Transformers reads this spelling."""
        own = self._own
        config = {
            "model_type": self._kind.model_type,
            "vocab_size": self._entries["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in self._entries,
            "attention_bias": "blk.0.attn_output.bias" in self._entries,
            "mlp_bias": "blk.0.ffn_down.bias" in self._entries,
            "rope_theta": own.get("rope.freq_base", 10000.0),
            "rope_scaling": self._rope_scaling(factors),
            "num_key_value_heads": own["attention.head_count"],
            **{usual: own[key] for key, usual in _REQUIRED_KEYS.items()},
            **{usual: own[key] for key, usual in _OPTIONAL_KEYS.items() if own.get(key)},
            **self._kind.amend(own),
        }
        tokens = {f"{role}_token_id": own.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos", "pad")}
        return {key: value for key, value in config.items() if value is not None} | tokens

    def tensors(self) -> dict[str, Stored]:
        """A name that is unknown stays as it is, for the engine to refuse."""
        tensors: dict[str, Stored] = {}
        for name, entry in self._entries.items():
            match, modules = _NAME.fullmatch(name), {**_MODULES, **self._kind.modules}
            if match and match["module"] in modules:
                tensors |= self._renamed(match, modules[match["module"]], entry)
            elif name not in ROPE_TENSORS:
                tensors[name] = Stored(entry, 0, 0.0)
        return tensors

    def _renamed(self, match: re.Match[str], module: str, entry: Entry) -> dict[str, Stored]:
        layer = f"layers.{match['layer']}." if match["layer"] else ""
        name = f"{'' if module == 'lm_head' else 'model.'}{layer}{module}.{match['part']}"
        if match["stack"] or match["expert"]:
            experts = enumerate(_unstacked(entry)) if match["stack"] else [(int(match["expert"]), entry)]
            return {name.replace(".mlp.", f".mlp.experts.{index}."): Stored(each, 0, 0.0) for index, each in experts}
        own, turns = self._own, self._kind.interleaved and match["module"] in ("attn_q", "attn_k")
        head = own.get("attention.key_length", own["embedding_length"] // own["attention.head_count"])
        return {name: Stored(entry, head if turns else 0, self._kind.gain_offset if module.endswith("norm") else 0.0)}

    def _rope_scaling(self, factors: Mapping[str, list[float]]) -> Settings | None:
        own, (every, short, long) = self._own, map(factors.get, ROPE_TENSORS)
        if long:
            return {"type": "longrope", "short_factor": short, "long_factor": long}
        if every:  # A divisor for each frequency, which is what `longrope` is for a text within its original context.
            within = {"original_max_position_embeddings": own["context_length"], "factor": 1.0, "attention_factor": 1.0}
            return {"rope_type": "longrope", "short_factor": every, "long_factor": every, **within}
        kind, factor = (
            own.get("rope.scaling.type", "linear"),
            own.get("rope.scaling.factor", own.get("rope.scale_linear")),
        )
        if kind == "none" or not factor:
            return None
        original = {"original_max_position_embeddings": own.get("rope.scaling.original_context_length")}
        return {"rope_type": kind, "factor": factor} | (original if all(original.values()) else {})


def _unstacked(entry: Entry) -> list[Entry]:
    size = entry.size // entry.shape[0]
    starts = range(entry.offset, entry.offset + entry.size, size)
    return [entry._replace(offset=start, size=size, shape=entry.shape[1:]) for start in starts]
