"""The pass itself, over buffers that never move. It is captured as a CUDA graph for each of a few numbers of rows."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from triton_ssd.engines.chunks import chunks
from triton_ssd.engines.native import layers
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cuda.attention import AttentionMixer, choose_grid
from triton_ssd.engines.native.cuda.delta import DeltaMixer
from triton_ssd.engines.native.cuda.layout import DeviceLayout, Layout
from triton_ssd.engines.native.cuda.mixer import Resources
from triton_ssd.engines.native.cuda.queue import Queue
from triton_ssd.engines.native.cuda.rowwise import Update, add_and_norm, gate
from triton_ssd.engines.native.cuda.weights import Loader, check_implemented, unimplemented
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.engines.native.rope import RotationTable, rotation_tables
from triton_ssd.engines.native.tensors import LayerTensors, ModelTensors

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)

_MIXERS: dict[type, Any] = {layers.Attention: AttentionMixer, layers.GatedDelta: DeltaMixer}


class Layer:
    def __init__(
        self, sizes: layers.Layer, tensors: LayerTensors, activation: layers.Activation, resources: Resources
    ) -> None:
        check_implemented(sizes, "mixer", "branches")
        check_implemented(tensors, "mixer_norm", "mixer", "branches", "mixer_update_norm", "branches_update_norm")
        if [len(branch.experts) for branch in tensors.branches] != [1]:
            raise unimplemented("experts")
        if activation != layers.Activation(activation.linear, activation.cubic):
            raise unimplemented("activation")
        loader = resources.loader
        (branch,) = tensors.branches
        check_implemented(branch, "input_norm", "experts")
        (mlp,) = branch.experts
        self.mixer: AttentionMixer | DeltaMixer = _MIXERS[type(sizes.mixer)](sizes.mixer, tensors.mixer, resources)
        self._mixer_norm, self._mlp_norm = loader.floats(tensors.mixer_norm), loader.floats(branch.input_norm)
        self._mixer_update_norm = loader.optional(tensors.mixer_update_norm)
        self._mlp_update_norm = loader.optional(tensors.branches_update_norm)
        self._gate_up, self._down = loader.linear(mlp.gate, mlp.up), loader.linear(mlp.down)
        self._activation, self._epsilon = activation, resources.epsilon

    def __call__(self, layout: DeviceLayout, hidden: torch.Tensor, update: Update, normed: torch.Tensor) -> Update:
        """A norm adds the update before it to `hidden`. So this takes the previous layer's last, and leaves its own."""
        add_and_norm(hidden, update, self._mixer_norm, self._epsilon, normed)
        update = Update(self.mixer(layout, normed), self._mixer_update_norm)
        add_and_norm(hidden, update, self._mlp_norm, self._epsilon, normed)
        gated = gate(functional.linear(normed, *self._gate_up), self._activation)
        return Update(functional.linear(gated, *self._down), self._mlp_update_norm)


class Stage:
    """Work on the first rows of the buffers. It runs on the smallest bucket that holds them."""

    def __init__(self, queue: Queue, buckets: Sequence[int], work: Callable[[int], None]) -> None:
        self._buckets = buckets
        # The largest goes first, so that the others' temporaries fit in its own.
        self._graphs = [queue.capture(partial(work, rows)) for rows in reversed(buckets)][::-1]

    def __call__(self, rows: int) -> None:
        self._graphs[bisect_left(self._buckets, rows)]()


def _check_implemented(arch: Architecture, tensors: ModelTensors) -> None:
    sizes = "vocab_size", "hidden_size", "max_context", "layers", "layer_input_size"
    arithmetic = "norm_epsilon", "embedding_scale", "logit_scale", "logit_cap", "activation"
    check_implemented(arch, *sizes, *arithmetic, "tied_embeddings", "config")
    check_implemented(tensors, "embeddings", "layers", "final_norm", "head")
    if arch.logit_cap is not None:
        raise unimplemented("cap on the logits")


class GraphModel:
    """`body` takes the layout to `states`, and `head` takes those to `logits`. Use it on its active queue."""

    def __init__(
        self,
        arch: Architecture,
        tensors: ModelTensors,
        pool: SlotPool,
        sequences: int,
        dtype: torch.dtype,
        queue: Queue,
        buckets: Sequence[int],
    ) -> None:
        _check_implemented(arch, tensors)
        self._arch, self._queue, self.max_rows = arch, queue, buckets[-1]
        self._grid = choose_grid(arch.layers, dtype, self.max_rows, queue.processors)
        loader = Loader(queue.device, dtype)
        rotations = {
            name: RotationTable(loader.floats(angles), loader.optional(query_scales))
            for name, (angles, query_scales) in rotation_tables(arch).items()
        }
        resources = Resources(loader, pool.sizes, self._grid, queue.processors, arch.norm_epsilon, rotations)
        self._layers = [
            Layer(sizes, own, arch.activation, resources)
            for sizes, own in zip(arch.layers, tensors.layers, strict=True)
        ]
        self._embeddings, self._final_norm = loader.matrix(tensors.embeddings), loader.floats(tensors.final_norm)
        self._head_weight = self._embeddings if tensors.head is tensors.embeddings else loader.matrix(tensors.head)
        self._packed, self.layout = DeviceLayout.allocate(
            pool, sequences, arch.max_context, self.max_rows, queue.device
        )
        self.states = self._embeddings.new_zeros(self.max_rows, arch.hidden_size)
        # Logits are float32, since 16 bits make many ties.
        self.logits = torch.zeros(self.max_rows, arch.vocab_size, device=queue.device)
        self.body, self.head = Stage(queue, buckets, self._body), Stage(queue, buckets, self._head)

    def copy_states(self, copies: Sequence[tuple[int, int]]) -> None:
        for (source, target), layer in product(copies, self._layers):
            if isinstance(layer.mixer, DeltaMixer):
                layer.mixer.copy_state(source, target)

    def read(self, layout: Layout, wanted: list[int]) -> torch.Tensor:
        """Run any number of rows, and return the states of the wanted ones."""
        parts = [self.states[:0]]
        for chunk in chunks(0, len(layout.rows), self.max_rows):
            rows = chunk.stop - chunk.start
            self.load(layout, chunk.start)
            self.body(rows)
            parts.append(self.states[:rows].clone())
        return torch.cat(parts).index_select(0, self._queue.upload(np.array(wanted, np.int64)))

    def load(self, layout: Layout, start: int = 0) -> None:
        self._queue.write(self._grid.pack(layout, start), self._packed)

    def _body(self, rows: int) -> None:
        arch, layout, states = self._arch, self.layout, self.states[:rows]
        embedded = self._embeddings.index_select(0, layout.tokens[:rows])
        hidden = embedded.float() * arch.embedding_scale  # The sum over layers can overflow float16.
        update = Update(torch.zeros_like(embedded))
        for layer in self._layers:
            update = layer(layout, hidden, update, states)
        add_and_norm(hidden, update, self._final_norm, arch.norm_epsilon, states)

    def _head(self, rows: int) -> None:
        states, head, logits = self.states[:rows], self._head_weight.T, self.logits[:rows]
        if states.dtype == logits.dtype:
            torch.mm(states, head, out=logits)
        else:
            torch.mm(states, head, out_dtype=logits.dtype, out=logits)
