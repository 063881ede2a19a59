"""The native decoder's pass in floating point on a CPU, in plain torch."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from triton_ssd.engines.devices import Cores
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.rows import Rows
from triton_ssd.engines.native.tensors import ModelTensors
from triton_ssd.engines.native.weights import Layer, load_weights


class _View(NamedTuple):
    """What the rows of one sequence see."""

    rows: torch.Tensor
    slots: torch.Tensor  # every slot that any of them reads
    masks: dict[int, torch.Tensor]  # window -> [row, slot]


class FloatModel:
    max_rows = 256

    def __init__(
        self, shape: Architecture, tensors: ModelTensors, slots: int, cores: Cores, dtype: torch.dtype
    ) -> None:
        self._shape, self._cores, self._dtype = shape, cores, dtype
        self._weights = load_weights(tensors, torch.device("cpu"), dtype)
        self._rope = torch.cat([shape.rope, shape.rope], dim=-1).to(dtype)
        kv_shape = (shape.layers, 2, slots, shape.kv_heads, shape.head_size)
        self._kv = torch.empty(kv_shape, dtype=dtype)  # Only written slots are read.

    @torch.inference_mode()
    def run(self, rows: Rows, borrow: bool) -> NDArray[np.float32]:
        torch.set_num_threads(len(self._cores.usable(borrow)))
        views = [self._view(rows, sequence) for sequence in np.unique(rows.sequences[rows.paths])]
        written = _indices(rows.slots[rows.paths, rows.positions])
        rope = self._rope[_indices(rows.positions)]
        hidden = self._weights.embeddings[_indices(rows.tokens)]
        for layer, kv, window in zip(self._weights.layers, self._kv, self._shape.windows, strict=True):
            queries, kv[0, written], kv[1, written] = self._heads(layer, hidden, rope)
            hidden = hidden + functional.linear(_attend(queries, kv, views, window), *layer.attention_out)
            gate, up = functional.linear(self._norm(hidden, layer.mlp_norm), *layer.gate_up).chunk(2, dim=-1)
            hidden = hidden + functional.linear(functional.silu(gate) * up, *layer.down)
        final = self._norm(hidden[_indices(rows.wanted)], self._weights.final_norm)
        return functional.linear(final, self._weights.head).float().numpy()

    def _heads(self, layer: Layer, hidden: torch.Tensor, rope: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Queries, keys and values, each [row, head, size]."""
        shape = self._shape
        qkv = functional.linear(self._norm(hidden, layer.attention_norm), *layer.qkv)
        heads = qkv.view(len(hidden), -1, shape.head_size)
        queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if layer.head_norms is not None:
            queries, keys = map(self._norm, (queries, keys), layer.head_norms)
        return _turn(queries, rope), _turn(keys, rope), values

    def _norm(self, values: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
        normed = functional.rms_norm(values.float(), gains.shape, eps=self._shape.norm_epsilon)
        return normed.to(self._dtype) * gains

    def _view(self, rows: Rows, sequence: int) -> _View:
        members = np.flatnonzero(rows.sequences[rows.paths] == sequence)
        paths, positions = rows.slots[rows.paths[members]], rows.positions[members]
        distances = positions[:, None] - np.arange(paths.shape[1])  # [row, position]
        slots, first = np.unique(paths[distances >= 0], return_index=True)
        slot_positions = np.nonzero(distances >= 0)[1][first]
        distances = distances[:, slot_positions]  # [row, slot]
        visible = (paths[:, slot_positions] == slots) & (distances >= 0)
        masks = {window: torch.from_numpy(visible & (distances < window)) for window in set(self._shape.windows)}
        return _View(_indices(members), _indices(slots), masks)


def _indices(values: NDArray[np.int32] | NDArray[np.intp]) -> torch.Tensor:
    return torch.from_numpy(values).long()


def _turn(heads: torch.Tensor, rope: torch.Tensor) -> torch.Tensor:
    low, high = heads.chunk(2, dim=-1)
    return heads * rope[:, :1] + torch.cat([-high, low], dim=-1) * rope[:, 1:]


def _attend(queries: torch.Tensor, kv: torch.Tensor, views: list[_View], window: int) -> torch.Tensor:
    results = torch.empty_like(queries)
    for view in views:
        keys, values = kv[:, view.slots].transpose(1, 2)[:, None]  # each [1, head, slot, size]
        own = queries[view.rows].transpose(0, 1)[None]
        mixed = functional.scaled_dot_product_attention(own, keys, values, view.masks[window], enable_gqa=True)
        results[view.rows] = mixed[0].transpose(0, 1)
    return results.flatten(1)
