"""Unpacks the tensors of a GGUF file with the format's own library, and undoes what its converter did to them."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray

from triton_ssd.checkpoints.folder import GGUF_INDEX, Checkpoint
from triton_ssd.checkpoints.gguf.header import TensorInfo
from triton_ssd.checkpoints.gguf.names import StoredTensor, Swap
from triton_ssd.checkpoints.tensors.deferred import Deferred

_16_BIT_TYPES = {GGMLQuantizationType.F16: torch.float16, GGMLQuantizationType.BF16: torch.bfloat16}


def gguf_tensors(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for name, (entry, rows, columns, *changes) in checkpoint.read_json(GGUF_INDEX)["tensors"].items():
        swaps = Swap(*rows) if rows else None, Swap(*columns) if columns else None
        stored = StoredTensor(TensorInfo(*entry), *swaps, *changes)
        dtype = _16_BIT_TYPES.get(GGMLQuantizationType(stored.entry.type), torch.float32)
        tensors[name] = Deferred.of(stored.entry.shape, dtype, partial(_rows, checkpoint.folder, stored))
    return tensors


def _rows(folder: Path, stored: StoredTensor, rows: slice) -> torch.Tensor:
    entry, kind = stored.entry, GGMLQuantizationType(stored.entry.type)
    data = np.memmap(folder / entry.file, np.uint8, "c", entry.offset, entry.size).reshape(entry.shape[0], -1)
    chosen = np.asarray(data[_sources(stored.rows, np.arange(rows.start, rows.stop))])
    if kind in _16_BIT_TYPES:
        values = torch.from_numpy(chosen).view(_16_BIT_TYPES[kind])
    else:
        values = torch.from_numpy(quants.dequantize(chosen, kind))
    values = values.view(-1, *entry.shape[1:])
    if stored.columns:
        values = values[:, torch.from_numpy(_sources(stored.columns, np.arange(entry.shape[1])))]
    if stored.exponentiated:
        values = values.neg().log()
    return values - stored.offset if stored.offset else values


def _sources(swap: Swap | None, wanted: NDArray[np.int_]) -> NDArray[np.int_]:
    """Where the file has these of Transformers' rows or columns."""
    if not swap:
        return wanted
    order = np.arange(swap.first * swap.second * swap.run).reshape(swap.first, swap.second, -1).swapaxes(0, 1).ravel()
    within = (wanted - swap.start) % len(order)
    return np.where(wanted < swap.start, wanted, wanted - within + order[within])
