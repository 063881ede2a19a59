"""The pass itself, over buffers that never move, captured for each size of a ladder of buckets."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np
import torch

from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cuda.attention import choose_grid
from triton_ssd.engines.native.cuda.layer import Layer
from triton_ssd.engines.native.cuda.layout import DeviceLayout, Layout
from triton_ssd.engines.native.cuda.mixer import Resources
from triton_ssd.engines.native.cuda.queue import Queue
from triton_ssd.engines.native.cuda.rowwise import Update, add_and_norm
from triton_ssd.engines.native.cuda.weights import Loader, check_implemented, unimplemented
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.engines.native.rope import RotationTable, rotation_tables
from triton_ssd.engines.native.tensors import ModelTensors

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class Stage:
    """Work on the first rows of the buffers. It runs on the smallest bucket that holds them."""

    def __init__(self, queue: Queue, buckets: Sequence[int], work: Callable[[int], None]) -> None:
        self._buckets = buckets
        # The largest goes first, so that the others' temporaries fit in its own.
        self._graphs = [queue.capture(partial(work, rows)) for rows in reversed(buckets)][::-1]

    def __call__(self, rows: int) -> None:
        self._graphs[bisect_left(self._buckets, rows)]()


def _check_implemented(shape: Architecture, tensors: ModelTensors) -> None:
    """Each layer checks its own parts."""
    sizes = "vocab_size", "hidden_size", "max_context", "layers", "layer_input_size"
    arithmetic = "norm_epsilon", "embedding_scale", "logit_scale", "logit_cap", "activation"
    check_implemented(shape, *sizes, *arithmetic, "tied_embeddings", "config")
    check_implemented(tensors, "embeddings", "layers", "final_norm", "head")
    if shape.logit_cap is not None:
        raise unimplemented("cap on the logits")


class GraphModel:
    """`body` takes the plan to `states`, and `head` takes those to `logits`. Use it on its active queue."""

    def __init__(
        self,
        shape: Architecture,
        tensors: ModelTensors,
        pool: SlotPool,
        sequences: int,
        dtype: torch.dtype,
        queue: Queue,
        buckets: Sequence[int],
    ) -> None:
        _check_implemented(shape, tensors)
        self._shape, self._queue, self.max_rows = shape, queue, buckets[-1]
        self._grid = choose_grid(shape.layers, dtype, self.max_rows, queue.processors)
        loader = Loader(queue.device, dtype)
        rotations = {
            name: RotationTable(loader.floats(angles), loader.optional(query_scales))
            for name, (angles, query_scales) in rotation_tables(shape).items()
        }
        resources = Resources(loader, pool.sizes, self._grid, queue.processors, shape.norm_epsilon, rotations)
        self._layers = [
            Layer(sizes, own, shape.activation, resources)
            for sizes, own in zip(shape.layers, tensors.layers, strict=True)
        ]
        self._embeddings, self._final_norm = loader.matrix(tensors.embeddings), loader.floats(tensors.final_norm)
        self._head_weight = self._embeddings if tensors.head is tensors.embeddings else loader.matrix(tensors.head)
        self._packed, self.plan = DeviceLayout.allocate(pool, sequences, shape.max_context, self.max_rows, queue.device)
        self.states = self._embeddings.new_zeros(self.max_rows, shape.hidden_size)
        # Logits are float32, since 16 bits make many ties.
        self.logits = torch.zeros(self.max_rows, shape.vocab_size, device=queue.device)
        self.body, self.head = Stage(queue, buckets, self._body), Stage(queue, buckets, self._head)

    def copy_states(self, copies: Sequence[tuple[int, int]]) -> None:
        for (source, target), layer in product(copies, self._layers):
            layer.mixer.copy_state(source, target)

    def read(self, layout: Layout, wanted: list[int]) -> torch.Tensor:
        """Run any number of rows, and return the states of the wanted ones."""
        parts = [self.states[:0]]
        for start in range(0, len(layout.rows), self.max_rows):
            rows = self.load(layout, start)
            self.body(rows)
            parts.append(self.states[:rows].clone())
        return torch.cat(parts).index_select(0, self._queue.upload(np.array(wanted, np.int64)))

    def load(self, layout: Layout, start: int = 0) -> int:
        """Make as many of these rows as fit the next that `body` runs, and say how many."""
        self._queue.write(self._grid.pack(layout, start), self._packed)
        return min(self.max_rows, len(layout.rows) - start)

    def _body(self, rows: int) -> None:
        shape, plan, states = self._shape, self.plan, self.states[:rows]
        embedded = self._embeddings.index_select(0, plan.tokens[:rows])
        hidden = embedded.float() * shape.embedding_scale  # The sum over layers can overflow float16.
        update = Update(torch.zeros_like(embedded))
        for layer in self._layers:
            update = layer(plan, hidden, update, states)
        add_and_norm(hidden, update, self._final_norm, shape.norm_epsilon, states)

    def _head(self, rows: int) -> None:
        states, head, logits = self.states[:rows], self._head_weight.T, self.logits[:rows]
        if states.dtype == logits.dtype:
            torch.mm(states, head, out=logits)
        else:
            torch.mm(states, head, out_dtype=logits.dtype, out=logits)
