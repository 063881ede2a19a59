"""The native decoder's pass in floating point, on torch."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from triton_ssd.engines.devices import Placement
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.rows import Rows
from triton_ssd.engines.native.tensors import LayerTensors, Linear, ModelTensors


class _Layer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: Linear
    head_norms: tuple[torch.Tensor, ...]
    attention_out: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear


class _View(NamedTuple):
    """What the rows of one sequence see."""

    rows: torch.Tensor
    slots: torch.Tensor  # every slot that any of them reads
    masks: dict[int, torch.Tensor]  # window -> [row, slot]


class FloatModel:
    max_rows = 256

    def __init__(
        self, shape: Architecture, tensors: ModelTensors, slots: int, placement: Placement, dtype: torch.dtype
    ) -> None:
        self._shape, self._cores, self._dtype = shape, placement.cores, dtype
        self._device = torch.device(placement.torch_device)
        self._embeddings = self._load(tensors.embeddings)
        self._head = self._embeddings if tensors.head is tensors.embeddings else self._load(tensors.head)
        self._final_norm = self._load(tensors.final_norm)
        self._layers = [self._load_layer(layer) for layer in tensors.layers]
        self._rope = self._load(torch.cat([shape.rope, shape.rope], dim=-1))
        kv_shape = (shape.layers, 2, slots, shape.kv_heads, shape.head_size)
        self._kv = torch.empty(kv_shape, dtype=dtype, device=self._device)  # Only written slots are read.

    @torch.inference_mode()
    def run(self, rows: Rows, borrow: bool) -> NDArray[np.float32]:
        torch.set_num_threads(len(self._cores.usable(borrow)))
        views = [self._view(rows, sequence) for sequence in np.unique(rows.sequences[rows.paths])]
        written = self._indices(rows.slots[rows.paths, rows.positions])
        rope = self._rope[self._indices(rows.positions)]
        hidden = self._embeddings[self._indices(rows.tokens)]
        for layer, kv, window in zip(self._layers, self._kv, self._shape.windows, strict=True):
            queries, kv[0, written], kv[1, written] = self._heads(layer, hidden, rope)
            hidden = hidden + functional.linear(_attend(queries, kv, views, window), *layer.attention_out)
            gate, up = functional.linear(self._norm(hidden, layer.mlp_norm), *layer.gate_up).chunk(2, dim=-1)
            hidden = hidden + functional.linear(functional.silu(gate) * up, *layer.down)
        final = self._norm(hidden[self._indices(rows.wanted)], self._final_norm)
        return functional.linear(final, self._head).float().cpu().numpy()

    def _heads(self, layer: _Layer, hidden: torch.Tensor, rope: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Queries, keys and values, each [row, head, size]."""
        shape = self._shape
        qkv = functional.linear(self._norm(hidden, layer.attention_norm), *layer.qkv)
        heads = qkv.view(len(hidden), -1, shape.head_size)
        queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        if layer.head_norms:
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
        masks = {
            window: torch.from_numpy(visible & (distances < window)).to(self._device)
            for window in set(self._shape.windows)
        }
        return _View(self._indices(members), self._indices(slots), masks)

    def _indices(self, values: NDArray[np.int32] | NDArray[np.intp]) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device, torch.int64)

    def _load(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, self._dtype, copy=True)

    def _load_linear(self, *linears: Linear) -> Linear:
        """One projection with the outputs of all. Either all of them have a bias or none has."""
        weight = self._load(torch.cat([linear.weight for linear in linears]))
        biases = [linear.bias for linear in linears if linear.bias is not None]
        return Linear(weight, self._load(torch.cat(biases)) if biases else None)

    def _load_layer(self, layer: LayerTensors) -> _Layer:
        return _Layer(
            attention_norm=self._load(layer.attention_norm),
            qkv=self._load_linear(layer.query, layer.key, layer.value),
            head_norms=tuple(map(self._load, layer.head_norms)),
            attention_out=self._load_linear(layer.attention_out),
            mlp_norm=self._load(layer.mlp_norm),
            gate_up=self._load_linear(layer.gate, layer.up),
            down=self._load_linear(layer.down),
        )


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
