"""The pass itself, over buffers that never move, captured for each size of a ladder of buckets."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cuda.attention import Attention
from triton_ssd.engines.native.cuda.layout import Layout, Plan
from triton_ssd.engines.native.cuda.queue import Queue
from triton_ssd.engines.native.cuda.rowwise import add_and_norm, gate, turn_and_store
from triton_ssd.engines.native.cuda.weights import Weights
from triton_ssd.speculation.messages import MAX_DEPTH

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class Stage:
    """Work on the first rows of the buffers. It runs on the smallest bucket that holds them."""

    def __init__(self, queue: Queue, buckets: Sequence[int], work: Callable[[int], None]) -> None:
        self._buckets = buckets
        # The largest goes first, so that the others' temporaries fit in its own.
        self._graphs = [queue.capture(partial(work, rows)) for rows in reversed(buckets)][::-1]

    def __call__(self, rows: int) -> None:
        self._graphs[bisect_left(self._buckets, rows)]()


class GraphModel:
    """`body` takes the plan to `states`, and `head` takes those to `logits`. Use it on its active queue."""

    def __init__(
        self, shape: Architecture, weights: Weights, slots: int, sequences: int, queue: Queue, buckets: Sequence[int]
    ) -> None:
        self._shape, self._weights, self._queue = shape, weights, queue
        self.max_rows, device = buckets[-1], queue.device
        self._attention = Attention(shape, self.max_rows, queue.processors, device)
        self._rope = shape.rope.to(device)
        self._kv = weights.head.new_empty(shape.layers, slots, 2, shape.kv_heads, shape.head_size)
        empty = self._attention.grid.pack([], [])
        table = (
            sequences * shape.max_context + self.max_rows * MAX_DEPTH
        )  # A shared prefix is listed for each sequence.
        self._packed = torch.zeros(len(empty) + table, dtype=torch.int32, device=device)
        self._plan = Plan.within(self._packed, self.max_rows)
        queue.write(empty, self._packed)
        self.states = weights.head.new_zeros(self.max_rows, shape.hidden_size)
        self.logits = torch.zeros(self.max_rows, shape.vocab_size, device=device)  # float32: 16 bits make many ties
        self.body, self.head = Stage(queue, buckets, self._body), Stage(queue, buckets, self._head)

    def read(self, layout: Layout, wanted: list[int]) -> torch.Tensor:
        """Run any number of rows, and return the states of the wanted ones."""
        parts = [self.states[:0]]
        for start in range(0, len(layout.rows), self.max_rows):
            rows = self.plan(layout, start)
            self.body(rows)
            parts.append(self.states[:rows].clone())
        return torch.cat(parts).index_select(0, self._queue.upload(np.array(wanted, np.int64)))

    def plan(self, layout: Layout, start: int = 0) -> int:
        """Make as many of these rows as fit the next that `body` runs, and say how many."""
        rows = layout.rows[start : start + self.max_rows]
        self._queue.write(self._attention.grid.pack(rows, layout.table), self._packed)
        return len(rows)

    def move(
        self, tokens: torch.Tensor, positions: torch.Tensor, live: torch.Tensor, at: int, suffixes: torch.Tensor
    ) -> None:
        """Fill in the planned rows, and the table from `at` on, without the host knowing with what."""
        plan, rows = self._plan, len(tokens)
        plan.tokens[:rows], plan.positions[:rows], plan.lasts[:rows] = tokens, positions, positions.where(live, -1)
        plan.table[at : at + len(suffixes)] = suffixes

    def _body(self, rows: int) -> None:
        shape, weights, plan, states = self._shape, self._weights, self._plan, self.states[:rows]
        embedded = weights.embeddings.index_select(0, plan.tokens[:rows])
        hidden = embedded.float() * shape.embedding_scale  # The sum over layers can overflow float16.
        update, its_gains, epsilon = torch.zeros_like(embedded), weights.final_norm[:0], shape.norm_epsilon
        for layer, kv, window, rotation in zip(weights.layers, self._kv, shape.windows, shape.rotations, strict=True):
            add_and_norm(hidden, update, its_gains, layer.attention_norms.input, epsilon, states)
            qkv = functional.linear(states, *layer.qkv)
            turn_and_store(shape, plan, qkv, layer.head_norms, self._rope[rotation], kv)
            update = functional.linear(self._attention(plan, qkv, kv, window), *layer.attention_out)
            add_and_norm(hidden, update, layer.attention_norms.update, layer.mlp_norms.input, epsilon, states)
            gated = gate(functional.linear(states, *layer.gate_up), shape.family.activation)
            update, its_gains = functional.linear(gated, *layer.down), layer.mlp_norms.update
        add_and_norm(hidden, update, its_gains, weights.final_norm, epsilon, states)

    def _head(self, rows: int) -> None:
        states, head, logits = self.states[:rows], self._weights.head.T, self.logits[:rows]
        if states.dtype == logits.dtype:
            torch.mm(states, head, out=logits)
        else:
            torch.mm(states, head, out_dtype=logits.dtype, out=logits)
