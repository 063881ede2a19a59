"""From llama.cpp's names for tensors to those of Transformers, with what the converter did to each.

Every result is a range of a file, so that its rows can be read alone. A tensor that the file fuses or stacks becomes
several, and none are joined: each expert has its own matrices in every family, and Qwen3-Next has Qwen3.5's.
"""

import re
from typing import NamedTuple

from triton_ssd.checkpoints.gguf.architectures import Architecture
from triton_ssd.checkpoints.gguf.header import GgufModel, TensorInfo
from triton_ssd.checkpoints.gguf.rope import ROPE_TENSORS

_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in ("q", "k")},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
}
_HALVES = {"ffn_gate_up": ("ffn_gate", "ffn_up"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
_NAME = re.compile(r"(blk\.(?P<layer>\d+)\.)?(?P<own>(?P<module>\w+?)(?P<stack>_exps)?(\.(?P<expert>\d+))?(\.\w+)?)")
# We use neither a vision tower nor the scales for 8-bit activations or KV.
_UNUSED = re.compile(r"^(v|mm)\.|\.(input|[kv])_scale$")


class Swap(NamedTuple):
    """From `start` on, the file has the order [any, first, second, run], and Transformers [any, second, first, run]."""

    start: int
    first: int
    second: int
    run: int


class StoredTensor(NamedTuple):
    entry: TensorInfo
    rows: Swap | None = None
    columns: Swap | None = None
    offset: float = 0.0  # The converter added this.
    exponentiated: bool = False  # The file has -exp(x) for x.


def renamed_tensors(file: GgufModel, architecture: Architecture) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name, entry in file.entries.items():
        if name not in ROPE_TENSORS and not _UNUSED.search(name):
            tensors |= _Tensor(file, architecture, name, entry).renamed()
    return tensors


class _Tensor:
    def __init__(self, file: GgufModel, architecture: Architecture, name: str, entry: TensorInfo) -> None:
        if not (match := _NAME.fullmatch(name)):
            raise file.refusal(f"the tensor {name:.80}")
        self._file, self._architecture = file, architecture
        self._match, self._entry = match, entry
        self._names = {**_MODULES, **architecture.names}

    def renamed(self) -> dict[str, StoredTensor]:
        match = self._match
        layer = f"layers.{match['layer']}." if match["layer"] else ""
        if match["own"] in self._names:  # a parameter of a module that is no plain projection or norm
            return {f"model.{layer}{self._names[match['own']]}": self._stored(match["module"], self._entry)}
        part = match["own"].rpartition(".")[2]
        if part not in ("weight", "bias"):
            raise self._file.refusal(f"the tensor {match[0]:.80}")
        tensors = {}
        for expert, whole in self._experts().items():
            for module, rows in self._unfused(whole).items():
                if module not in self._names:
                    raise self._file.refusal(f"the tensor {match[0]:.80}")
                usual = self._names[module]
                if expert is not None:
                    usual = f"{self._architecture.experts}.{expert}.{usual.removeprefix('mlp.')}"
                root = "" if usual == "lm_head" else "model."
                tensors[f"{root}{layer}{usual}.{part}"] = self._stored(module, rows)
        return tensors

    def _experts(self) -> dict[int | None, TensorInfo]:
        """Each expert's part by its number. A tensor that belongs to no expert has the number None."""
        match, entry = self._match, self._entry
        if not match["stack"]:
            return {int(match["expert"]) if match["expert"] else None: entry}
        count, *shape = entry.shape
        return {index: _rows(entry, index, index + 1)._replace(shape=shape) for index in range(count)}

    def _unfused(self, entry: TensorInfo) -> dict[str, TensorInfo]:
        """A delta layer's `attn_qkv` is called `ssm_qkv` here, to tell it from that of attention."""
        module, layer, rows = self._match["module"], f"blk.{self._match['layer']}", entry.shape[0]
        if module in _HALVES:
            return _split(entry, dict.fromkeys(_HALVES[module], rows // 2))
        if module == "attn_qkv_gate":
            gates = self._file["ssm.inner_size"]
            return _split(entry, {"ssm_qkv": rows - gates, "attn_gate": gates})
        if module != "attn_qkv" or self._architecture.fused:
            return {module: entry}
        if f"{layer}.ssm_a" in self._file.entries:
            return {"ssm_qkv": entry}
        queries = self._file.entries[f"{layer}.attn_output.weight"].shape[1] * (2 if self._architecture.gated else 1)
        keys = (rows - queries) // 2
        return _split(entry, {"attn_q": queries, "attn_k": keys, "attn_v": rows - queries - keys})

    def _stored(self, module: str, entry: TensorInfo) -> StoredTensor:
        if module == "ssm_conv1d":
            entry = entry._replace(shape=[entry.shape[0], 1, *entry.shape[1:]])
        if module == "ffn_gate_inp_shexp":
            entry = entry._replace(shape=[1, entry.shape[-1]])
        if self._architecture.interleaved and module in ("attn_q", "attn_k"):
            return StoredTensor(entry, rows=Swap(0, self._file.head_size // 2, 2, 1))
        if module.endswith("_norm") and module != "ssm_norm":
            return StoredTensor(entry, offset=self._architecture.gain_offset)
        tiles = self._tiles(module) if self._architecture.tiled else None
        if module == "ssm_out":
            return StoredTensor(entry, columns=tiles)
        return StoredTensor(entry, rows=tiles, exponentiated=module == "ssm_a")

    def _tiles(self, module: str) -> Swap | None:
        key_heads, value_heads = self._file["ssm.group_count"], self._file["ssm.time_step_rank"]
        queries_and_keys = 2 * key_heads * self._file["ssm.state_size"]
        head = self._file["ssm.inner_size"] // value_heads
        layouts = {
            **dict.fromkeys(("ssm_qkv", "ssm_conv1d"), (queries_and_keys, head)),
            **dict.fromkeys(("attn_gate", "ssm_out"), (0, head)),
            **dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"), (0, 1)),
        }
        if module not in layouts:
            return None
        start, run = layouts[module]
        return Swap(start, value_heads // key_heads, key_heads, run)


def _split(entry: TensorInfo, counts: dict[str, int]) -> dict[str, TensorInfo]:
    parts, start = {}, 0
    for module, count in counts.items():
        parts[module] = _rows(entry, start, start + count)
        start += count
    return parts


def _rows(entry: TensorInfo, start: int, stop: int) -> TensorInfo:
    row_bytes, count = entry.size // entry.shape[0], stop - start
    offset = entry.offset + start * row_bytes
    return entry._replace(offset=offset, size=count * row_bytes, shape=[count, *entry.shape[1:]])
