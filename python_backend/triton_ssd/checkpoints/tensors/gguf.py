"""Unpacks the tensors of a GGUF file with the format's own library, and undoes what its converter did to them."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants

from triton_ssd.checkpoints.folder import GGUF_INDEX, Checkpoint
from triton_ssd.checkpoints.gguf.config import Stored
from triton_ssd.checkpoints.gguf.header import Entry
from triton_ssd.checkpoints.tensors.deferred import Deferred

_ROUTERS = {"mixtral": "gate", "granitemoe": "router.layer"}
_HALVES = {GGMLQuantizationType.F16: torch.float16, GGMLQuantizationType.BF16: torch.bfloat16}


def gguf_tensors(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for name, (entry, *changes) in checkpoint.read_json(GGUF_INDEX)["tensors"].items():
        stored = Stored(Entry(*entry), *changes)
        dtype = _HALVES.get(GGMLQuantizationType(stored.entry.type), torch.float32)
        tensors[name] = Deferred.of(stored.entry.shape, dtype, partial(_rows, checkpoint.folder, stored))
    return tensors


def with_own_expert_names(model_type: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """As Transformers expects that family to store its experts. `gguf_tensors` names all as Qwen's."""
    if model_type not in _ROUTERS:
        return tensors
    named = {name: tensor for name, tensor in tensors.items() if ".mlp." not in name}
    for layer in (name.removesuffix(".mlp.gate.weight") for name in tensors if name.endswith(".mlp.gate.weight")):
        named[f"{layer}.block_sparse_moe.{_ROUTERS[model_type]}.weight"] = router = tensors[f"{layer}.mlp.gate.weight"]
        gates, ups, downs = (
            [tensors[f"{layer}.mlp.experts.{index}.{part}_proj.weight"] for index in range(len(router))]
            for part in ("gate", "up", "down")
        )
        if model_type == "mixtral":
            parts = {
                f"experts.{index}.{name}": each
                for name, own in (("w1", gates), ("w3", ups), ("w2", downs))
                for index, each in enumerate(own)
            }
        else:
            parts = {
                "input_linear": torch.cat([torch.stack(gates), torch.stack(ups)], 1),
                "output_linear": torch.stack(downs),
            }
        named |= {f"{layer}.block_sparse_moe.{name}.weight": tensor for name, tensor in parts.items()}
    return named


def _rows(folder: Path, stored: Stored, rows: slice) -> torch.Tensor:
    entry, head = stored.entry, stored.interleaved_head
    data = np.memmap(folder / entry.file, np.uint8, "c", entry.offset, entry.size).reshape(entry.shape[0], -1)
    order = np.arange(rows.start, rows.stop)
    if head:  # Element i of a head's first half lies at 2i, and of its second half at 2i + 1.
        half, index = np.divmod(order % head, head // 2)
        order += 2 * index + half - order % head
    kind, chosen = GGMLQuantizationType(entry.type), np.asarray(data[order])
    values = (
        torch.from_numpy(chosen).view(_HALVES[kind])
        if kind in _HALVES
        else torch.from_numpy(quants.dequantize(chosen, kind))
    )
    values = values.view(-1, *entry.shape[1:])
    return values - stored.offset if stored.offset else values
