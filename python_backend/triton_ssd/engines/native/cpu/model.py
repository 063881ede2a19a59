"""The model as the decoder sees it: rows in, logits out."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np
import torch
from numpy.typing import DTypeLike

from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.devices import Cores, pinned
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cpu.attention import BUNDLE
from triton_ssd.engines.native.cpu.bundles import Attention
from triton_ssd.engines.native.cpu.experts import count_places, new_routing
from triton_ssd.engines.native.cpu.features import HEAD_MULTIPLE
from triton_ssd.engines.native.cpu.formats import FLOATS, INPUT_MULTIPLE, Format
from triton_ssd.engines.native.cpu.forward import STAGES_PER_LAYER, Buffers, Weights, forward
from triton_ssd.engines.native.cpu.heads import Heads
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, specialized
from triton_ssd.engines.native.cpu.kernel_cache import cached_kernels
from triton_ssd.engines.native.cpu.loader import Loader, as_floats
from triton_ssd.engines.native.cpu.matrix import pack, unpack
from triton_ssd.engines.native.cpu.memory import round_up, zeros
from triton_ssd.engines.native.cpu.outliers import find_outliers
from triton_ssd.engines.native.cpu.quantize import Activations, quantize_weights
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.cpu.tasks import new_workers
from triton_ssd.engines.native.cpu.vectors import WIDTH
from triton_ssd.engines.native.tensors import ModelTensors

_SAMPLE_SINKS = 32


class CpuModel:
    max_rows = 64  # More rows' activations would no longer fit a core's L2 cache.

    def __init__(
        self,
        shape: Architecture,
        tensors: ModelTensors,
        dtype: Dtype,
        slots: int,
        cores: Cores,
        instructions: InstructionSet,
    ) -> None:
        self._shape, self._cores, self._instructions = shape, cores, instructions
        loader = Loader(instructions, shape, tensors, dtype)
        self._embeddings, self._weights = loader.embeddings, loader.weights
        self._heads = _new_heads(shape, tensors, slots, np.float32 if dtype == Dtype.FLOAT32 else np.uint16)
        self._buffers = _new_buffers(shape, self._weights, self.max_rows, len(cores.all))
        # Helpers sleep between passes, so an idle model leaves its cores to the other one.
        self._helpers = [
            ThreadPoolExecutor(1, f"core{core}", os.sched_setaffinity, (0, cores.affinity(core)))
            for core in cores.all[1:]
        ]
        self._compile()
        torch.set_num_threads(1)  # torch only converts a few rows here, and its idle threads would spin
        loader.fill(len(cores.all))
        if self._weights.down.format not in FLOATS:
            self._weights = self._weights._replace(outliers=find_outliers(tensors.layers, self._record_sinks(tensors)))

    def turned_as(self, shape: Architecture) -> Self:
        """The same weights with another rotation, and so with a KV store of their own. Only one may run at a time."""
        twin = copy.copy(self)
        kv = zeros(self._heads.kv.shape, self._heads.kv.dtype, sparse=True)
        twin._heads = self._heads._replace(rope=as_floats(shape.rope), kv=kv)
        return twin

    def run(self, rows: Rows, spans: Ints | None = None) -> Floats:
        """Store the rows' KV, and return [len(rows.wanted), padded vocabulary] logits, or only these spans of them."""
        if not all(0 <= token < self._shape.vocab_size for token in rows.tokens.tolist()):  # Kernels check no index.
            raise IndexError("a token is outside the vocabulary")
        weights = self._weights
        if spans is not None:
            weights = weights._replace(head=weights.head._replace(spans=spans))
        return self._run(weights, self._heads, self._buffers, rows)

    def _run(self, weights: Weights, heads: Heads, buffers: Buffers, rows: Rows) -> Floats:
        count = len(rows.tokens)
        np.multiply(unpack(self._embeddings, rows.tokens), self._shape.embedding_scale, out=buffers.hidden[:count])
        buffers.update[:count] = 0
        logits = np.empty((len(rows.wanted), weights.head.scales.shape[1]), np.float32)
        cores = self._cores.usable
        first, *others = new_workers(len(cores), (self._shape.layers + 1) * STAGES_PER_LAYER)
        arguments = weights, heads, buffers, rows, logits
        with pinned(self._cores.affinity(cores[0])):
            for helper, worker in zip(self._helpers, others, strict=False):
                helper.submit(self._forward, self._instructions, worker, *arguments)
            self._forward(self._instructions, first, *arguments)  # returns when every task is done, by anyone
        return logits

    def _record_sinks(self, tensors: ModelTensors) -> Floats:
        """The MLPs' activations for tokens from all over the vocabulary, each as the first of a sequence."""
        tokens = np.linspace(0, self._shape.vocab_size - 1, _SAMPLE_SINKS, dtype=np.int32)
        each = np.arange(len(tokens), dtype=np.int32)
        rows = Rows(tokens, np.zeros_like(each), each, each.reshape(-1, 1), each)
        sizes = self._shape.layers, len(tokens), self._shape.experts, self._weights.down.inputs
        recorded = zeros(sizes, np.float32, sparse=True)
        heads = _new_heads(self._shape, tensors, len(tokens), self._heads.kv.dtype)
        self._run(self._weights, heads, self._buffers._replace(recorded=recorded), rows)
        return recorded

    def _compile(self) -> None:
        instructions, ints, floats = self._instructions, np.empty(0, np.int32), np.empty((0, 0), np.float32)
        name, words, (worker,) = type(instructions).__name__, ints.reshape(0, 0), new_workers(1, 0)
        with cached_kernels(f"{name}-packing", [quantize_weights, pack]):
            quantize_weights(instructions, Format.INT8.value, floats, words, floats.ravel(), ints)
            for unit in (np.int16, np.int32):
                pack(np.empty((0, 0), unit), np.empty((0, 0, 0), unit), 0)
        with cached_kernels(f"{name}-kv{8 * self._heads.kv.itemsize}", [forward]):  # for weights of any format
            arguments = self._weights, self._heads, self._buffers, Rows(ints, ints, ints, words, ints), floats
            self._forward = specialized(forward, instructions, worker, *arguments)


def _new_heads(shape: Architecture, tensors: ModelTensors, slots: int, kv: DTypeLike) -> Heads:
    norms = [as_floats(torch.stack(layer.head_norms)) for layer in tensors.layers if layer.head_norms]
    padded_size = round_up(shape.head_size, HEAD_MULTIPLE)
    return Heads(
        queries=shape.heads,
        groups=shape.kv_heads,
        size=shape.head_size,
        scale=float(shape.attention_scale),
        epsilon=shape.norm_epsilon,
        norms=np.array(norms, np.float32).reshape(-1, 2, shape.head_size),
        rope=as_floats(shape.rope),
        rotations=np.array(shape.rotations, np.int32),
        windows=np.array(shape.windows, np.int32),
        kv=zeros((shape.layers, 2, shape.kv_heads, slots, padded_size), kv, sparse=True),
    )


def _new_buffers(shape: Architecture, weights: Weights, rows: int, threads: int) -> Buffers:
    hidden, padded_head = (round_up(shape.hidden_size, INPUT_MULTIPLE), round_up(shape.head_size, HEAD_MULTIPLE))
    inputs = round_up(max(hidden, shape.mlp_size, shape.heads * padded_head), INPUT_MULTIPLE)
    # The spare vector keeps rows from lying a power of two apart, where they would share cache sets.
    outputs = max(weights.qkv.scales.shape[1], weights.gate_up.scales.shape[1]) + WIDTH
    places = count_places(rows, shape.experts, shape.active_experts)
    return Buffers(
        hidden=zeros((rows, hidden), np.float32),
        update=zeros((rows, hidden), np.float32),
        normed=zeros((rows, hidden), np.float32),
        projected=zeros((places, outputs), np.float32),
        results=zeros((places, hidden), np.float32),
        outlying=zeros((places, hidden), np.float32),
        attention=Attention(
            queries=zeros((shape.kv_heads, rows * shape.heads // shape.kv_heads + BUNDLE, padded_head), np.float32),
            common=zeros((rows,), np.int32),
            scores=zeros((threads, BUNDLE, round_up(shape.max_context + WIDTH + 1, WIDTH)), np.float32),
            sums=zeros((threads, BUNDLE, padded_head), np.float32),
        ),
        routing=new_routing(rows, shape.experts, shape.active_experts, threads),
        activations=Activations(zeros((places, inputs + WIDTH), np.float32), zeros((places,), np.float32)),
        scratch=zeros((threads, inputs), np.float32),
        every_row=np.arange(rows, dtype=np.int32),
        first_rows=np.array([[(0, 0, count)] for count in range(rows + 1)], np.int32),
        recorded=zeros((0, 0, 0, 0), np.float32),
    )
